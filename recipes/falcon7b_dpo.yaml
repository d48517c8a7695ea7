# Run DPO on all weights of Falcon-7B, with an fp16 reference and a DeepSpeed JSON of one's own.
# Hardware: 8 x 40GB
stage: dpo
output_dir: runs/falcon7b_dpo

model:
  name_or_path: tiiuae/falcon-7b
  dtype: bf16
  chat_template: human_assistant

reference: {dtype: fp16}  # a frozen copy, sharded like the policy; without this line it is bf16

data:
  train: Anthropic/hh-rlhf  # whole transcripts; the prompt is the turns that both sides share
  eval: {path: Anthropic/hh-rlhf, max_rows: 1000}
  max_length: 1024

dpo: {beta: 0.1}

train:
  learning_rate: 5.0e-7
  global_batch_size: 64
  micro_batch_size: 2
  warmup_steps: 150
  save_steps: 0.2
  eval_steps: 0.1
  gradient_checkpointing: true

deepspeed:
  config: deepspeed/zero3_offload_auto.json  # each "auto" is filled in from this recipe
