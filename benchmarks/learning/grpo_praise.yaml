# GRPO with a reward function: teach distilgpt2 to use words of praise when it continues film reviews.
stage: grpo
output_dir: runs/grpo_praise
model: {name_or_path: distilbert/distilgpt2, chat_template: none}
lora: {r: 8}
reward: {functions: "praise.py:praises"}
data:
  train: stanfordnlp/sst2
  eval: {path: stanfordnlp/sst2, max_rows: 100}
  columns: {prompt: sentence}
  prompt_words: 4
  max_length: 64
rollout: {max_new_tokens: 8, prompts_per_step: 4, top_k: 20}
train: {learning_rate: 3.0e-3, lr_scheduler: constant, max_steps: 15, micro_batch_size: 32, eval_at_start: true}
