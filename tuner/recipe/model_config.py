"""A model's config.json as plain JSON, without torch and without the network."""

import json
import os
from pathlib import Path
from typing import Any

from tuner.errors import InputError

_SHAPES = Path(__file__).parent / "shapes"


def read_config(name_or_path: str, revision: str | None = None) -> dict[str, Any] | None:
    """Look in a folder, in the hub's cache, then among the shipped shapes."""
    if os.path.isdir(name_or_path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        return _read(Path(name_or_path) / "config.json")
    return _cached(name_or_path, revision) or shipped_shape(name_or_path)


def shipped_shape(name: str) -> dict[str, Any] | None:
    wanted = name.replace("/", "--").lower()
    return next((_read(file) for file in _SHAPES.glob("*.json") if file.stem.lower() == wanted), None)


def hidden_size(config: dict[str, Any] | None) -> int | None:
    """Return the model's width, under any of the names that architectures give it."""
    sections = (config, config.get("text_config") or {}) if config else ()
    sizes = (section.get(name) for section in sections for name in ("hidden_size", "n_embd", "d_model", "dim"))
    return next((size for size in sizes if isinstance(size, int)), None)


def _cached(name: str, revision: str | None) -> dict[str, Any] | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(name, "config.json", revision=revision)
    except (ValueError, OSError):
        return None
    return _read(Path(found)) if isinstance(found, str) else None


def _read(file: Path) -> dict[str, Any] | None:
    if not file.is_file():
        return None
    try:
        config = json.loads(file.read_bytes())
    except (ValueError, OSError) as error:
        raise InputError(f"{file}: cannot be read as JSON: {error}") from None
    if not isinstance(config, dict):
        raise InputError(f"{file}: must hold a JSON object")
    return config
