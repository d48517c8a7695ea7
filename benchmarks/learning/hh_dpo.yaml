# DPO on Anthropic's HH conversations, on two ranks under ZeRO-3.
stage: dpo
output_dir: runs/hh_dpo
model: {name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct, chat_template: human_assistant}
lora: {r: 8, target_modules: [q_proj, v_proj]}
data:
  train: Anthropic/hh-rlhf
  eval: 0.05
  max_length: 96
  max_prompt_length: 32
  overlong: truncate
  bad_rows: skip
train: {learning_rate: 5.0e-4, global_batch_size: 16, micro_batch_size: 8, max_steps: 16}
deepspeed: {zero_stage: 3}
launch: {nproc: 2}
