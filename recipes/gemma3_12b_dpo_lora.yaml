# Run DPO on Gemma 3 12B with LoRA. The reference is the same base without the adapter.
# Hardware: 4 x 80GB
stage: dpo
output_dir: runs/gemma3_12b_dpo_lora

model: {name_or_path: google/gemma-3-12b-it, dtype: bf16}

lora: {r: 16, target_modules: all-linear}

data:
  train: trl-lib/ultrafeedback_binarized
  eval: {path: trl-lib/ultrafeedback_binarized, max_rows: 512}
  max_length: 2048

dpo: {beta: 0.1}

train:
  learning_rate: 5.0e-6
  global_batch_size: 64
  micro_batch_size: 2
  warmup_steps: 0.1
  save_steps: 0.1
  eval_steps: 0.1
  gradient_checkpointing: true

deepspeed: {zero_stage: 2}
