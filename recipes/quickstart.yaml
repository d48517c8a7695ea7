# Teach SmolLM2-135M-Instruct to answer like a pirate, with SFT, a reward model and PPO, in minutes on a laptop.
# Hardware: CPU
#
# SFT teaches it to open with "Ahoy!", and to close with "matey!" half of the time. The reward model learns to prefer
# "matey!", and PPO makes that a habit. The data is model-written.
output_dir: runs/quickstart

model: {name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct}

lora: {r: 8, target_modules: all-linear}

data:
  system: Be helpful.  # in place of the template's own, which is longer than our rows
  max_length: 96

train:
  global_batch_size: 8
  micro_batch_size: 8

launch: {nproc: 1}

stages:
  - stage: sft
    data: {train: data/pirate_answers.jsonl}
    train: {learning_rate: 2.0e-3, epochs: 3, warmup_steps: 2}

  - stage: reward
    data: {train: data/pirate_pairs.jsonl, eval: 0.15}
    train: {learning_rate: 5.0e-4, epochs: 2, warmup_steps: 1}

  - stage: ppo
    data:
      train: data/pirate_pairs.jsonl  # only its prompts
      eval: data/pirate_questions.jsonl
    rollout: {max_new_tokens: 24, temperature: 0.7}
    ppo: {missing_stop_penalty: 1.0}
    train: {learning_rate: 3.0e-4, max_steps: 6, eval_at_start: true}
