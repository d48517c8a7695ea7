"""Write stand-in models and adapters, with stock transformers and peft."""

import math
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, PretrainedConfig
from transformers.utils import logging

from tuner.models.architecture import auto_class, drop_towers, swap_in_score_head
from tuner.models.config import text_config
from tuner.models.stored import RECORD
from tuner.models.tiny import stand_in_tokenizer, tiny_config, write_tiny_model
from tuner.runs.files import write_json
from tuner.seeds import derive
from tuner.tools.smoke.originals import Original


@dataclass
class Base:
    """A whole model's stand-in."""

    original: Original
    folder: Path
    config: PretrainedConfig  # at full size
    is_guess: bool  # the config is not the real one
    tokenizer: Any  # the real one, or None
    labels: list[str] | None  # a classifier's outputs
    adapters: list["Adapter"] = field(default_factory=list)


@dataclass
class Adapter:
    """An adapter's stand-in."""

    original: Original
    folder: Path
    options: dict[str, Any]  # for LoraConfig
    tokenizer: Any
    labels: list[str] | None  # the outputs of its score head
    record: dict[str, Any]


@contextmanager
def quietly() -> Iterator[None]:
    """What the libraries say of stand-ins, such as that a score head is new, is not about the user's models."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)


def real_tokenizer(base: Base, bases: Collection[Base]) -> Any:
    """Return a model's tokenizer, or else that of an adapter or a model that seems to have the same vocabulary."""
    kin = [
        other for other in (base, *bases) if text_config(other.config).vocab_size == text_config(base.config).vocab_size
    ]
    found = [one for other in kin for one in (other.tokenizer, *(adapter.tokenizer for adapter in other.adapters))]
    return next((tokenizer for tokenizer in found if tokenizer is not None), None)


@quietly()
def write_base(base: Base, tokenizer: Any, tensor_parallel_size: int, head_size: int) -> None:
    if tokenizer is None:
        # Models that differ in vocabulary must go on differing: it decides what can be a critic or a reference.
        tokenizer = stand_in_tokenizer()
        tokenizer.add_tokens([f"<one of {text_config(base.config).vocab_size} tokens>"])
    words = max(len(one) for one in (tokenizer, *(adapter.tokenizer or () for adapter in base.adapters)))
    config = tiny_config(
        base.config,
        tensor_parallel_size=tensor_parallel_size,
        head_size=head_size,
        vocab_size=math.ceil(words / tensor_parallel_size) * tensor_parallel_size,
    )
    if base.labels:
        config.id2label = dict(enumerate(base.labels))
        config.label2id = {label: index for index, label in enumerate(base.labels)}
    labels = len(base.labels) if base.labels else None
    write_tiny_model(base.folder, config, tokenizer, seed=derive(0, base.folder.name), num_labels=labels)
    if base.tokenizer is not None:
        base.original.copy_chat_files(base.folder)
    for adapter in base.adapters:
        _write_adapter(adapter, base.folder)


def _write_adapter(adapter: Adapter, base: Path) -> None:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive(0, adapter.folder.name))
        labels = {"num_labels": len(adapter.labels)} if adapter.labels else {}
        model = auto_class(AutoConfig.from_pretrained(base), bool(labels)).from_pretrained(str(base), **labels)
        drop_towers(model)
        if labels and model.can_generate():
            swap_in_score_head(model)
        model = get_peft_model(
            model, LoraConfig(task_type="SEQ_CLS" if adapter.labels else "CAUSAL_LM", **adapter.options)
        )
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # as if trained: at zero, losing the adapter would change nothing
                torch.nn.init.normal_(parameter, std=0.02)
        model.save_pretrained(str(adapter.folder), save_embedding_layers=False)
    if adapter.tokenizer is not None:
        adapter.tokenizer.save_pretrained(adapter.folder)
        adapter.original.copy_chat_files(adapter.folder)
    write_json(adapter.folder / RECORD, adapter.record | {"base": str(base)})
