# The main job in small: a reward model from SST-2's labels, then PPO, with all four roles as adapters on one base.
# sentiment.py, beside this file, writes the data files and judges the result.
output_dir: runs/sentiment_rlhf
model: {name_or_path: HuggingFaceTB/SmolLM2-135M, chat_template: none}
lora: {r: 8}
data: {max_length: 96}
train: {learning_rate: 1.0e-3, lr_scheduler: linear}
deepspeed: {zero_stage: 3}
launch: {nproc: 2}
stages:
  - stage: reward
    data: {train: train_pairs.jsonl, eval: dev_pairs.jsonl}
    # PPO games a weaker reward model, such as one from 30 steps on q_proj and v_proj alone.
    train: {global_batch_size: 16, micro_batch_size: 8, warmup_steps: 5, max_steps: 90}
  - stage: ppo
    data: {train: train.jsonl, eval: dev.jsonl, prompt_words: 4}
    rollout: {max_new_tokens: 16}
    # Unclipped, the score keeps paying for ever more praise. The critic starts as the reward model, so its values
    # are good from the first step, and a low lambda can lean on them.
    ppo: {kl_coef: 0.15, score_clip: 4, lam: 0.75, value_coef: 0.02}
    critic: {learning_rate: 5.0e-4}
    train: {global_batch_size: 32, micro_batch_size: 16, max_steps: 36, eval_at_start: true}
