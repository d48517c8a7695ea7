"""Where each step's metrics go: the run folder, the terminal, the trackers and the health checks."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tuner import console
from tuner.distributed import world
from tuner.errors import Stopped
from tuner.recipe.schema import Recipe
from tuner.runs import health, phases
from tuner.runs.folder import METRICS, Row, RunFolder
from tuner.runs.progress import Display
from tuner.runs.trackers import Outcome, Trackers


class Journal:
    """The journal of every rank but the first, which writes nothing."""

    def record(self, row: Row, samples_file: str, samples: list[Row]) -> None:
        pass

    def rows(self) -> list[Row]:
        return []


class _Leader(Journal):
    def __init__(self, folder: RunFolder, recipe: dict[str, Any], display: Display, trackers: Trackers) -> None:
        self._folder, self._recipe, self._display, self._trackers = folder, recipe, display, trackers
        self._rows = folder.metrics()
        self._warned: set[str] = set()

    def record(self, row: Row, samples_file: str, samples: list[Row]) -> None:
        with phases.phase("save"):
            if samples:
                self._folder.append(samples_file, ({"step": row["step"], **sample} for sample in samples))
            self._folder.append(METRICS, [row])
        self._rows.append(row)
        self._trackers.log(row["step"], row)
        (self._display.evaluation if health.is_evaluation(row) else self._display.step)(row)
        if row.get("skipped"):
            console.say(f"fp16 overflowed, so an update was skipped. The loss scale is now {row['loss_scale']:g}.")
        for message in health.warnings(self._rows, self._recipe):
            if message not in self._warned:
                self._warned.add(message)
                console.warn(message)

    def rows(self) -> list[Row]:
        return self._rows


@contextmanager
def open_journal(folder: RunFolder, name: str, recipe: Recipe, step: int, total_steps: int) -> Iterator[Journal]:
    """For a run that has done `step` steps. How it ends is noted in run.json and in the trackers."""
    if not world.is_leader():
        yield Journal()
        return
    trackers = Trackers(recipe.train, folder.path, recipe.dump(), first_step=step + 1 if step else 0)
    outcome: Outcome = "failed"
    try:
        with Display(name, step, total_steps) as display:
            yield _Leader(folder, recipe.dump(), display, trackers)
        outcome = "finished"
    except Stopped:
        outcome = "stopped"
        raise
    finally:
        with suppress(OSError):  # a full disk must not hide the error that it caused
            folder.set_status(status=outcome, seconds={key: round(value, 3) for key, value in phases.seconds.items()})
        trackers.close(outcome)
