# Distil SmolLM2-135M-Instruct into the base model that it was tuned from. Give data.train a file of instructions.
stage: distill
output_dir: runs/distill

model: {name_or_path: HuggingFaceTB/SmolLM2-135M, chat_template: HuggingFaceTB/SmolLM2-135M-Instruct}
lora: {r: 16}
teacher: {model: HuggingFaceTB/SmolLM2-135M-Instruct}

data: {train: alpaca_en_demo.json, eval: 0.08, max_prompt_length: 80, overlong: drop}
rollout: {max_new_tokens: 32}
train: {learning_rate: 1.0e-3, global_batch_size: 8, micro_batch_size: 8, max_steps: 30, warmup_steps: 2, eval_at_start: true}
