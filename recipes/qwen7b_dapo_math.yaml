# Run DAPO on Qwen2.5-7B-Instruct with competition maths. The verifier needs the `math` extra.
# Hardware: 8 x 80GB
stage: grpo
output_dir: runs/qwen7b_dapo_math

model: {name_or_path: Qwen/Qwen2.5-7B-Instruct, dtype: bf16}

data:
  train: {path: open-r1/DAPO-Math-17k-Processed, subset: en, columns: {prompt: prompt, answer: solution}}
  eval: {path: HuggingFaceH4/aime_2024, split: train, columns: {prompt: problem}}
  system: 'Work the problem out step by step, and put the final answer in \boxed{}.'
  max_length: 5120

reward:
  functions:
    - tuner.rewards:math_answer
    - name: trl.rewards:get_soft_overlong_punishment
      args: {max_completion_len: 4096, soft_punish_cache: 1024}
  pass_score: 0.0001  # a right answer passes, whatever it loses for its length

rollout:
  mode: vllm  # `auto` needs no vLLM
  prompts_per_step: 64
  max_new_tokens: 4096
  eval_samples: 16

grpo:
  group_size: 16
  clip_range: 0.2
  clip_range_high: 0.28
  average: token
  mask_truncated: true
  resample: 4

train:
  learning_rate: 1.0e-6
  lr_scheduler: constant
  global_batch_size: 256  # four updates for each rollout
  micro_batch_tokens: auto
  warmup_steps: 20
  save_steps: 0.1
  eval_steps: 0.1
  eval_at_start: true
  gradient_checkpointing: true

deepspeed: {zero_stage: 3}
