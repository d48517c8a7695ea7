# Run GSPO on the mixture of experts Qwen3-30B-A3B, with LoRA on attention. The verifier needs the `math` extra.
# Hardware: 8 x 80GB
#
# A whole response has one ratio, so a token that goes to other experts after an update barely moves it.
stage: grpo
output_dir: runs/qwen30b_moe_gspo_lora

model: {name_or_path: Qwen/Qwen3-30B-A3B, dtype: bf16}

lora: {r: 32, target_modules: [q_proj, k_proj, v_proj, o_proj]}

data:
  train: {path: open-r1/DAPO-Math-17k-Processed, subset: en, columns: {prompt: prompt, answer: solution}}
  eval: 0.01
  system: 'Put the final answer in \boxed{}.'
  max_length: 9216

reward:
  functions: tuner.rewards:math_answer

rollout:
  mode: vllm
  prompts_per_step: 32
  max_new_tokens: 8192

grpo:
  group_size: 8
  loss: gspo
  average: sequence
  clip_range: 3.0e-4
  clip_range_high: 4.0e-4

train:
  learning_rate: 1.0e-5
  lr_scheduler: constant
  global_batch_size: 64  # four updates for each rollout
  micro_batch_tokens: auto
  save_steps: 0.1
  eval_steps: 0.1
  gradient_checkpointing: true

deepspeed: {zero_stage: 3}
