# Run PPO on all weights of Mistral-7B, with prompts of up to 10,000 tokens and everything offloaded to the CPU.
# Hardware: 6 x 80GB
stage: ppo
output_dir: runs/mistral7b_ppo_long

model:
  name_or_path: mistralai/Mistral-7B-v0.1
  dtype: bf16
  chat_template: llama2

reward:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE
  input: response  # it reads only 512 tokens

critic:  # the classifier has another vocabulary, so this is the starting policy with a fresh head
  lora: {r: 16}
  learning_rate: 1.0e-4
  warmup_steps: 10

data:
  train: Yukang/LongAlpaca-12k
  eval: 0.005
  max_length: 10256
  max_prompt_length: 10000
  overlong: truncate

rollout:
  max_new_tokens: 256
  micro_batch_size: 4

train:
  learning_rate: 1.0e-6
  global_batch_size: 24
  micro_batch_tokens: 10256
  warmup_steps: 10
  save_steps: 0.1
  eval_steps: 0.1
  keep_checkpoints: 2
  gradient_checkpointing: true
  report_to: wandb

deepspeed: {zero_stage: 3, offload_optimizer: cpu, offload_param: cpu}
launch: {gpu_ids: [0, 1, 2, 3, 4, 5]}
