"""One stage's run folder. Only rank 0 writes through this class."""

import fcntl
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tuner import console
from tuner.distributed import world
from tuner.errors import InputError
from tuner.recipe.yaml_text import dump_yaml
from tuner.runs import files
from tuner.runs.checkpoint import Checkpoint, DamagedError, checkpoints_in
from tuner.runs.jsonl import iter_rows, read_rows
from tuner.runs.trackers import TRACKER_FILES

METRICS, SAMPLES, EVAL_SAMPLES = "metrics.jsonl", "samples.jsonl", "eval_samples.jsonl"
RECIPE, STATUS = "recipe.yaml", "run.json"
_RECIPE_HEADER = "# Written by tuner. Training this recipe again repeats the run.\n"
_OWN_FILES = (METRICS, SAMPLES, EVAL_SAMPLES, STATUS, "final", *TRACKER_FILES)
_OWN_PATTERNS = ("ds_config.json", "ds_config.*.json", "logs/rank-*.log", "checkpoints/step-*")

Row = dict[str, Any]


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.final = self.path / "final"
        self.checkpoints = self.path / "checkpoints"

    def own_paths(self) -> list[Path]:
        """What is here under the names that tuner writes."""
        named = [self.path / name for name in (*_OWN_FILES, RECIPE)]
        matched = [path for pattern in _OWN_PATTERNS for path in sorted(self.path.glob(pattern))]
        return [path for path in named if path.exists()] + matched

    def has_progress(self) -> bool:
        """Whether starting afresh would lose anything. A run that failed while loading leaves nothing to keep."""
        metrics = self.path / METRICS
        return (
            self.final.exists()
            or bool(checkpoints_in(self.checkpoints))
            or (metrics.exists() and metrics.stat().st_size > 0)
        )

    def strangers(self) -> list[Path]:
        """What tuner did not write, yet would remove or replace."""
        recipe = self.path / RECIPE
        if not (self.path / STATUS).exists():
            ours = recipe.is_file() and recipe.read_bytes().startswith(_RECIPE_HEADER.encode())
            return [path for path in self.own_paths() if not (path == recipe and ours)]
        return Checkpoint(self.final).added_files() if self.final.exists() else []

    def clear(self) -> None:
        paths = sorted(self.own_paths(), key=lambda path: path.name == STATUS)  # last, since it marks the rest as ours
        for path in paths:
            files.remove(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock goes with the process, so a killed run leaves none behind."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise InputError(f"output_dir: cannot write to {self.path}: {error.strerror}.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"output_dir: another run is using {self.path}. Choose another folder.") from None
            except OSError:
                console.warn(f"{self.path} is on a file system without locks. Keep other runs out of it.")
            yield

    def write_recipe(self, recipe: dict[str, Any]) -> None:
        files.write_text(self.path / RECIPE, _RECIPE_HEADER + dump_yaml(recipe))

    def status(self) -> Row:
        path = self.path / STATUS
        return json.loads(path.read_text()) if path.exists() else {}

    def set_status(self, **fields: Any) -> None:
        files.write_json(self.path / STATUS, self.status() | fields)

    def metrics(self) -> list[Row]:
        return read_rows(self.path / METRICS)

    def append(self, name: str, rows: Iterable[Row]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.writelines(_line(row) for row in rows)

    def flush(self) -> None:
        """Make sure that the rows before a checkpoint outlast a power cut, as the checkpoint does."""
        for name in (METRICS, SAMPLES, EVAL_SAMPLES):
            if (self.path / name).exists():
                files.sync(self.path / name)

    def rewind(self, step: int) -> None:
        """Forget what happened after `step`, since it is about to happen again."""
        for folder in (self.path, self.checkpoints):
            files.remove_leftovers(folder)
        for name in (METRICS, SAMPLES, EVAL_SAMPLES):
            if (path := self.path / name).exists():
                files.write_text(path, "".join(_line(row) for row in iter_rows(path) if step and row["step"] <= step))

    def newest_whole_checkpoint(self) -> Checkpoint | None:
        """All ranks call this, and share the reading."""
        damaged: dict[Path, DamagedError] = {}
        for path in reversed(world.on_leader(lambda: list(checkpoints_in(self.checkpoints).values()))):
            try:
                Checkpoint(path).verify(together=True)
            except DamagedError as error:
                damaged[path] = error
                continue
            world.on_leader(partial(_set_aside, damaged, path))
            return Checkpoint(path)
        if damaged:
            raise InputError(*map(str, damaged.values()), "No checkpoint is whole. --overwrite starts afresh.")
        return None

    def prune(self, keep: int, best_step: int | None) -> None:
        for step, path in list(checkpoints_in(self.checkpoints).items())[:-keep]:
            if step != best_step:
                files.remove(path)


def _set_aside(damaged: dict[Path, DamagedError], whole: Path) -> None:
    """Renamed, they neither count as kept nor get overwritten."""
    for path, cause in damaged.items():
        console.warn(f"{cause} Resuming from {whole.name} instead.")
        files.remove(aside := path.with_suffix(".damaged"))
        path.rename(aside)


def _line(row: Row) -> str:
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
    }
    return json.dumps(finite, ensure_ascii=False, default=str) + "\n"
