# Run KTO on Qwen2.5-7B-Instruct with LoRA: each row is one answer, labelled good or bad.
# Hardware: 2 x 40GB
stage: kto
output_dir: runs/qwen7b_kto_lora

model: {name_or_path: Qwen/Qwen2.5-7B-Instruct, dtype: bf16}

lora: {r: 16, target_modules: all-linear}

data:
  train: trl-lib/kto-mix-14k
  eval: {path: trl-lib/kto-mix-14k, max_rows: 512}
  max_length: 2048

kto:
  beta: 0.1
  desirable_weight: 1.0  # with uneven labels, raise the weight of the rarer one
  undesirable_weight: 1.0

train:
  learning_rate: 5.0e-6
  global_batch_size: 32  # the KL estimate comes from the whole step, so keep this well above 1
  micro_batch_size: 2
  warmup_steps: 0.1
  save_steps: 0.25
  eval_steps: 0.25
  gradient_checkpointing: true

deepspeed: {zero_stage: 2}
