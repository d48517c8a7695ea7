# Train all weights of Llama-3.1-8B on conversations, packed, under ZeRO-3.
# Hardware: 8 x 80GB
stage: sft
output_dir: runs/llama8b_sft_full

model:
  name_or_path: meta-llama/Llama-3.1-8B
  dtype: bf16
  chat_template: chatml
  special_tokens: ["<|im_start|>", "<|im_end|>"]  # ChatML's markers, one new token each

data:
  train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}
  eval: {path: HuggingFaceH4/ultrachat_200k, split: test_sft, max_rows: 512}
  max_length: 4096
  packing: true

train:
  learning_rate: 1.0e-5
  global_batch_size: 64  # packs, not conversations
  micro_batch_size: 4
  warmup_steps: 0.03
  save_steps: 0.2
  eval_steps: 0.1
  keep_checkpoints: 2  # each is about 100 GB
  gradient_checkpointing: true

deepspeed: {zero_stage: 3}
