# SFT, a reward model and PPO on 300 of Anthropic's HH conversations, split 20/40/40, on two ranks under ZeRO-3.
output_dir: runs/hh_three_stages
model: {name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct, chat_template: human_assistant}
lora: {r: 8, target_modules: [q_proj, v_proj]}
data:
  train: Anthropic/hh-rlhf
  eval: 0.1
  max_length: 96
  max_prompt_length: 48
  overlong: truncate
  bad_rows: skip
train: {global_batch_size: 16, micro_batch_size: 8, eval_at_start: true}
deepspeed: {zero_stage: 3}
launch: {nproc: 2}
stages:
  - {stage: sft, data: {slice: [0.0, 0.2]}, train: {learning_rate: 2.0e-3}}
  - {stage: reward, data: {slice: [0.2, 0.6]}, train: {learning_rate: 1.0e-3}}
  - {stage: ppo, data: {slice: [0.6, 1.0]}, train: {learning_rate: 1.0e-3}, rollout: {max_new_tokens: 16}}
