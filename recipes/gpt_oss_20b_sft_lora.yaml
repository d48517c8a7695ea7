# Fine-tune gpt-oss-20b with LoRA on attention and on the routed experts. Its MXFP4 weights are widened to bf16.
# Hardware: 4 x 80GB
stage: sft
output_dir: runs/gpt_oss_20b_sft_lora

model: {name_or_path: openai/gpt-oss-20b, dtype: bf16}

lora: {r: 8, target_modules: all-linear, experts: true}

data:
  train: HuggingFaceH4/Multilingual-Thinking
  eval: 0.05
  max_length: 2048
  overlong: drop

train:
  learning_rate: 2.0e-4
  global_batch_size: 16
  micro_batch_size: 2
  warmup_steps: 0.03
  eval_steps: 0.25
  gradient_checkpointing: true

deepspeed: {zero_stage: 3}
