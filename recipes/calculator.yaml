# Teach SmolLM2-135M-Instruct to call a calculator with a short SFT, then let GRPO find out that calling it pays.
# Hardware: CPU
output_dir: runs/calculator

model: {name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct}

lora: {r: 8}

stages:
  - stage: sft
    data: {train: data/arithmetic_answers.jsonl}  # a third of the answers call the tool
    train: {learning_rate: 1.5e-3, global_batch_size: 6, micro_batch_size: 6}

  - stage: grpo
    data:
      train: data/arithmetic_questions.jsonl
      eval: 0.25
    rollout:
      tools: tools/calculator.py:calculator
      max_turns: 2
      max_new_tokens: 96
      prompts_per_step: 4
    reward:
      functions: tools/calculator.py:exact_number
    grpo: {group_size: 4}
    train: {learning_rate: 3.0e-4, lr_scheduler: constant, max_steps: 10, micro_batch_size: 8, eval_at_start: true}
