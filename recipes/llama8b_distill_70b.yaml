# Distil Llama-3.1-70B-Instruct into the 8B model, on responses that the student samples itself.
# Hardware: 8 x 80GB
stage: distill
output_dir: runs/llama8b_distill_70b

model: {name_or_path: meta-llama/Llama-3.1-8B-Instruct, dtype: bf16}

lora: {r: 64, target_modules: all-linear}

teacher:
  model: meta-llama/Llama-3.1-70B-Instruct
  deepspeed: {zero_stage: 3}  # sharded, while each GPU holds the whole student

data:
  train: trl-lib/ultrafeedback-prompt
  eval: {path: trl-lib/ultrafeedback-prompt, max_rows: 256}
  max_length: 2048

rollout: {max_new_tokens: 1024, micro_batch_size: auto}

train:
  learning_rate: 1.0e-4
  global_batch_size: 128
  micro_batch_tokens: auto
  warmup_steps: 5
  save_steps: 0.1
  eval_steps: 0.1
  gradient_checkpointing: true

deepspeed: {zero_stage: 2}
