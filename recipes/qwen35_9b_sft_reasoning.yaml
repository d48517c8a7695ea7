# Fine-tune Qwen3.5-9B on reasoning traces with LoRA. Its vision tower is left as it is.
# Hardware: 4 x 80GB
stage: sft
output_dir: runs/qwen35_9b_sft_reasoning

model: {name_or_path: Qwen/Qwen3.5-9B, dtype: bf16}

lora: {r: 32, target_modules: all-linear}

data:
  train: {path: open-r1/Mixture-of-Thoughts, subset: math}  # each answer opens with <think>...</think>
  eval: 0.005
  max_length: 8192
  overlong: drop  # a trace that is cut never reaches its answer

train:
  learning_rate: 1.0e-4
  global_batch_size: 32
  micro_batch_size: 1
  warmup_steps: 0.03
  save_steps: 0.1
  eval_steps: 0.1
  gradient_checkpointing: true

deepspeed: {zero_stage: 2}
