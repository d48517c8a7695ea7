"""Build a folder once for each key, however many ranks ask for it at the same time."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from tuner.errors import InputError

Loaded = TypeVar("Loaded")


def cache_root() -> Path:
    return Path(os.environ.get("TUNER_CACHE") or "~/.cache/tuner").expanduser()


def cached(key: Any, build: Callable[[Path], None], load: Callable[[Path], Loaded]) -> Loaded:
    """Return `load(folder)`, after `build(folder)` if the folder for `key` is missing or damaged."""
    root = cache_root() / "data"
    name = hashlib.sha256(json.dumps([_code_digest(), key], sort_keys=True).encode()).hexdigest()[:32]
    folder, draft = root / name, root / f"{name}.draft"
    try:
        root.mkdir(parents=True, exist_ok=True)
        with (root / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                return load(folder)
            except (OSError, ValueError, EOFError):
                _rebuild(folder, draft, build)
            return load(folder)
    except OSError as error:
        raise InputError(
            f"Cannot write the data cache in {root}: {error}. Set TUNER_CACHE to another folder."
        ) from None


def _rebuild(folder: Path, draft: Path, build: Callable[[Path], None]) -> None:
    for stale in (folder, draft):
        shutil.rmtree(stale, ignore_errors=True)
    draft.mkdir()
    try:
        build(draft)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@cache
def _code_digest() -> str:
    """Any change to the code that makes the examples retires the old ones, with no version number to forget."""
    digest = hashlib.sha256(version("transformers").encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
