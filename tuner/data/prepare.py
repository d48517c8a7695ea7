"""From a recipe to the examples that its stage trains on."""

import json
from dataclasses import dataclass
from pathlib import Path

from tuner.data.building import build
from tuner.data.cache import cached
from tuner.data.chat import Chat
from tuner.data.report import Report
from tuner.data.sources import Reader, open_source
from tuner.data.store import Examples
from tuner.errors import InputError
from tuner.recipe.schema import Recipe

__all__ = ["Examples", "Prepared", "Report", "prepare", "refusals", "with_lengths"]

DEFAULT_MAX_LENGTH = 2048


@dataclass(frozen=True)
class Prepared:
    train: Examples
    eval: Examples | None
    ptx: Examples | None
    report: Report


def with_lengths(recipe: Recipe, context: int | None) -> Recipe:
    """Fill in `data.max_length` and `data.max_prompt_length`. `context` is the most tokens that the model takes."""
    data = recipe.data
    response = recipe.rollout.max_new_tokens if recipe.is_rl else 0
    asked = (data.max_prompt_length or 0) + response
    default = max(DEFAULT_MAX_LENGTH, asked if data.max_prompt_length else 0)
    max_length = data.max_length or min(default, context or default)
    if context and max_length > context:
        raise InputError(
            f"data.max_length: {max_length} is more than the model's context of {context} tokens. "
            "Lower it, or stretch the context with `model.rope_scaling`."
        )
    if response >= max_length:
        raise InputError(
            f"rollout.max_new_tokens: {response} leaves no room for a prompt in data.max_length {max_length}. "
            "Lower the one or raise the other."
        )
    if asked > max_length:
        added = f" plus rollout.max_new_tokens {response}" if response else ""
        raise InputError(
            f"data.max_prompt_length: {data.max_prompt_length}{added} is more than data.max_length {max_length}. "
            "Lower the one or raise the other."
        )
    lengths = {"max_length": max_length, "max_prompt_length": data.max_prompt_length or max_length - response}
    return recipe.model_copy(update={"data": data.model_copy(update=lengths)})


def prepare(recipe: Recipe, chat: Chat, *, check: bool = True) -> Prepared:
    """Return the stage's examples, from the cache if nothing that matters has changed.

    Without `check`, data that is too long or has no usable rows is returned all the same; see `refusals`.
    """
    if recipe.data.system is not None and chat.form is None:
        raise InputError("data.system: there is no system turn with `model.chat_template: none`. Remove one of them.")
    readers = _open_sources(recipe)
    key = {
        "recipe": recipe.model_dump(
            mode="json", include={"stage": True, "seed": True, "data": True, "ppo": {"ptx_data"}}
        ),
        "sources": {name: [reader.identity() for reader in group] for name, group in readers.items()},
        "chat": chat.identity(),
    }
    prepared = cached(key, lambda folder: build(folder, recipe, chat, readers), _load)
    if check and (problems := refusals(prepared.report)):
        raise InputError(*problems)
    return prepared


def refusals(report: Report) -> list[str]:
    return [refusal for part in (report, *report.others.values()) for refusal in part.refusals]


def _open_sources(recipe: Recipe) -> dict[str, list[Reader]]:
    data = recipe.data
    readers = {"train": [open_source(source, data.columns) for source in data.train]}
    if isinstance(data.eval, list):
        readers["eval"] = [open_source(source, data.columns, for_eval=True) for source in data.eval]
    if recipe.stage == "ppo" and recipe.ppo.ptx_data:
        readers["ptx"] = [open_source(source, {}) for source in recipe.ppo.ptx_data]
    return readers


def _load(folder: Path) -> Prepared:
    report = Report.from_data(json.loads((folder / "report.json").read_text()))
    others = {name: Examples(folder / name) for name in report.others}
    return Prepared(Examples(folder / "train"), others.get("eval"), others.get("ptx"), report)
