"""Read a stored model one tensor at a time."""

import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from tuner.errors import InputError
from tuner.models import internals, stored
from tuner.models.specs import HostSpec

# In the order that transformers prefers them.
_ENTRIES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclass(frozen=True)
class StoredTensor:
    shape: torch.Size
    read: Callable[[], Tensor]


def stored_tensors(host: HostSpec) -> dict[str, StoredTensor]:
    if getattr(host.config, "quantization_config", None):
        raise InputError(f"{host.name} is stored quantized. Name its unquantized original with model.name_or_path=...")
    # torch's format from before 1.6 cannot be mapped into memory, so such a file is read whole, and kept for a while.
    read_whole = lru_cache(maxsize=1)(stored.read_tensors)
    tensors: dict[str, StoredTensor] = {}
    for path in _weight_files(host):
        try:
            headers, readers = internals.open_weights([str(path)])
        except (SafetensorError, RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
            raise InputError(f"{path}: the file is damaged ({str(error).splitlines()[0]}). Restore it.") from None
        if path.suffix != ".safetensors" and not zipfile.is_zipfile(path):
            readers = {key: partial(lambda file, key: read_whole(file)[key], path, key) for key in headers}
        tensors |= {key: StoredTensor(header.shape, readers[key]) for key, header in headers.items()}
    return tensors


def _weight_files(host: HostSpec) -> list[Path]:
    def find(*names: str) -> Path:
        path = stored.find(host.name, *names, revision=host.revision)
        if path is None:
            raise InputError(f"{host.name} has no {names[0]}. Restore it, or name a copy with model.name_or_path=...")
        return path

    entry = find(*_ENTRIES)
    if entry.suffix != ".json":
        return [entry]
    return [find(name) for name in sorted(set(stored.read_json(entry)["weight_map"].values()))]
