"""Check a stage's data at full length, then cut the stage down to two small steps."""

from typing import Any

from tuner.data.chat import Chat
from tuner.data.prepare import prepare, refusals
from tuner.errors import InputError
from tuner.models.config import context_length, load_config
from tuner.recipe import keys
from tuner.recipe.loading import changed
from tuner.recipe.schema import Recipe
from tuner.tools.smoke.rows import SOURCE_KEYS

STEPS = 2

_TRAIN_ROWS, _EVAL_ROWS = 16, 4
_NEW_TOKENS = 8
_LENGTHS = (128, 512, 2048)


def checked_length(recipe: Recipe, chat: Chat, lengths_are_real: bool) -> int:
    """Refuse the data that the real run would, and return the most tokens that a rehearsed row may have.

    The recipe's limits say nothing of made-up rows, or where each byte is a token. Those get room beyond them.
    """
    assert recipe.data.max_length
    if lengths_are_real:
        prepare(recipe, chat)
        return recipe.data.max_length
    prepare(changed(recipe, {"data.overlong": "truncate"}), chat, check=False)
    context = context_length(load_config(recipe.model.name_or_path))
    return max(recipe.data.max_length, min(context or _LENGTHS[-1], _LENGTHS[-1]))


def shrunk(recipe: Recipe, ranks: int) -> Recipe:
    """Leave each rank two passes a step, so that gradients are accumulated."""
    train = recipe.train
    changes: dict[str, Any] = {
        "train.max_steps": STEPS,
        "train.epochs": 1,
        "train.global_batch_size": 2 * ranks,
        "train.gradient_accumulation_steps": None,
        "train.micro_batch_size": None if train.micro_batch_tokens else 1,
        "train.warmup_steps": 1 if train.warmup_steps else 0,
        "train.save_steps": 1,
        "train.eval_steps": None,
        "train.report_to": [],
        "train.project": None,
        "train.run_name": None,
    }
    if recipe.is_rl:
        new_tokens = min(recipe.rollout.max_new_tokens, _NEW_TOKENS)
        changes |= {
            "rollout.prompts_per_step": None,
            "rollout.max_new_tokens": new_tokens,
            "rollout.min_new_tokens": min(recipe.rollout.min_new_tokens, new_tokens),
        }
    if recipe.stage == "ppo":
        changes["critic.warmup_steps"] = 1 if recipe.critic.warmup_steps else 0
    if recipe.stage == "grpo":
        changes["grpo.group_size"] = 2
    return changed(recipe, changes)


def data_changes(recipe: Recipe, chat: Chat, longest: int) -> dict[str, Any]:
    """Take the first rows of each source, at the shortest length that leaves some usable; failing that, all rows."""
    lengths = [*(length for length in _LENGTHS if length < longest), longest]
    options = [_few_rows(recipe) | _length(recipe, length) for length in lengths]
    for changes in options:
        try:
            if not refusals(prepare(changed(recipe, changes), chat, check=False).report):
                return changes
        except InputError:  # as when these few rows have one prompt, and none can be held out
            break
    return _length(recipe, longest)


def _few_rows(recipe: Recipe) -> dict[str, Any]:
    changes: dict[str, Any] = {"data.slice": None}
    if isinstance(recipe.data.eval, float):
        changes["data.eval"] = _EVAL_ROWS / _TRAIN_ROWS
    for key in SOURCE_KEYS:
        sources, most = keys.get(recipe, keys.split(key)), _EVAL_ROWS if key == "data.eval" else _TRAIN_ROWS
        for index, source in enumerate(sources if isinstance(sources, list) else []):
            changes[f"{key}.{index}.max_rows"] = min(source.max_rows or most, most)
    return changes


def _length(recipe: Recipe, length: int) -> dict[str, Any]:
    prompt = length - (recipe.rollout.max_new_tokens if recipe.is_rl else 0)
    changes = {"data.max_length": length, "data.max_prompt_length": prompt, "data.overlong": "truncate"}
    return changes | ({"train.micro_batch_tokens": length} if recipe.train.micro_batch_tokens else {})
