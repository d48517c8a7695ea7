"""Tiny models, adapters, data and recipes, made with the stock libraries alone."""

import json
import random
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.families import FAMILIES
from tuner.models.tiny import stand_in_tokenizer, tiny_config, write_tiny_model
from tuner.recipe import keys
from tuner.recipe.loading import from_data
from tuner.runs.jsonl import read_rows

WORDS = ["red", "green", "blue", "cat", "dog", "sun", "rain", "tree", "why", "how", "one", "two"]


def write_model(folder, family="llama", *, seed=0, num_labels=None, **changes):
    config = FAMILIES.get(family, {"model_type": family})
    config = tiny_config(config, tensor_parallel_size=2, **changes)
    write_tiny_model(folder, config, stand_in_tokenizer(), seed=seed, num_labels=num_labels)
    return str(folder)


def stock(base, adapter=None, scorer=False, **options):
    """A model as a user would load it."""
    if scorer:
        model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, **options)
        model.config.pad_token_id = None
    else:
        model = AutoModelForCausalLM.from_pretrained(base, **options)
    return (PeftModel.from_pretrained(model, str(adapter)) if adapter else model).eval()


def write_adapter(folder, base, *, scorer=False, seed=1, **options):
    """An adapter that is far from zero."""
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options
    model = get_peft_model(
        stock(base, scorer=scorer), LoraConfig(task_type="SEQ_CLS" if scorer else "CAUSAL_LM", **options)
    )
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.03)
    model.save_pretrained(folder)
    return str(folder)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def pairs(count, seed=0):
    """Preference rows of uneven length, which also serve as SFT rows and as prompts."""
    rng = random.Random(seed)

    def text(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    return [
        {"prompt": f"{row} {text(6)}", "chosen": f"yes {text(5)}", "rejected": f"no {text(3)}"} for row in range(count)
    ]


def pipeline(stage, output_dir, model, data, changes=None):
    """A recipe of 7 rows per epoch in steps of 4, so that every second step is short and ranks get unequal shares."""
    recipe = {
        "stage": stage,
        "output_dir": str(output_dir),
        "model": {"name_or_path": model},
        "lora": {"r": 4},
        "data": {"train": data, "max_rows": 7},
        "train": {"global_batch_size": 4, "micro_batch_size": 1, "max_steps": 4, "learning_rate": 1e-3},
    }
    # Adam's default epsilon would blow the rounding noise of a near-zero gradient up to a whole step.
    recipe["train"]["adam_epsilon"] = 1e-5
    if stage in ("ppo", "grpo"):
        recipe["rollout"] = {"max_new_tokens": 6, "stop": list("aeiou0123456789")}
    for key, value in (changes or {}).items():
        keys.put(recipe, keys.split(key), value)
    return from_data(recipe)


def steps(folder):
    return [row for row in read_rows(Path(folder, "metrics.jsonl")) if "seconds" in row]


def evaluations(folder):
    return [row for row in read_rows(Path(folder, "metrics.jsonl")) if "seconds" not in row]


def samples(folder):
    return read_rows(Path(folder, "samples.jsonl"))
