"""The one loop behind every stage: steps, evaluations, saves, and stopping on request."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from tuner.distributed import signals, world
from tuner.errors import StoppedAndSaved
from tuner.runs.checkpoint import Checkpoint
from tuner.runs.folder import EVAL_SAMPLES, SAMPLES, RunFolder
from tuner.runs.journal import Journal
from tuner.runs.phases import peak_memory_mib, phase
from tuner.seeds import derive
from tuner.training import saving
from tuner.training.stage import Stage


@dataclass
class Best:
    """The saved step that `train.keep_best` protects."""

    metric: str | None = None
    step: int | None = None
    value: float | None = None

    def is_beaten_by(self, row: dict[str, Any]) -> bool:
        value = row.get(self.metric or "")
        if value is None or self.value is None:
            return value is not None
        return value < self.value if str(self.metric).endswith(("loss", "kl")) else value > self.value


class Loop:
    """`identity` is what a later resume compares with; it goes into every checkpoint."""

    def __init__(self, stage: Stage, folder: RunFolder, journal: Journal, identity: dict[str, Any]) -> None:
        self.stage, self.folder, self.journal, self.identity = stage, folder, journal, identity
        self.schedule, self.train = stage.setting.schedule, stage.recipe.train
        self.step = self._saved_step = 0
        self._saved_at = time.monotonic()
        self._latest: dict[str, Any] = {}  # this step's metrics, with its evaluation's
        self._best = Best(self.train.keep_best)

    def resume(self, checkpoint: Checkpoint) -> None:
        with phase("load"):
            saving.restore(self.stage, checkpoint)
        self.step = self._saved_step = checkpoint.step
        if checkpoint.state["best"]["metric"] == self.train.keep_best:
            self._best = Best(**checkpoint.state["best"])

    def run(self) -> None:
        with signals.deferred():
            with suppress(signals.Abandoned):
                self._run_steps()
                with phase("save"):
                    saving.save_final(self.stage, self.folder.final, self.step, self.identity)
                return
            self._save()
        raise StoppedAndSaved(f"Stopped after step {self.step} of {self.schedule.total_steps}.")

    def _run_steps(self) -> None:
        if not world.broadcast(self.journal.has_evaluation(self.step)):  # a stop may have come between the two
            self._evaluate_if_due()
        while self.step < self.schedule.total_steps:
            if world.any_rank(signals.requested()):
                raise signals.Abandoned
            self._train_step()
            self._evaluate_if_due()
            if self._save_is_due():
                self._save()

    def _train_step(self) -> None:
        step, started = self.step + 1, time.perf_counter()
        torch.manual_seed(derive(self.stage.recipe.seed, "dropout", step, world.rank()))
        examples = self.stage.setting.data.train
        metrics = self.stage.train_step(step, [examples[index] for index in self.schedule.order.indices(step)])
        self.step = step
        peak = round(max(world.gather(peak_memory_mib())), 1)
        self._latest = {"step": step, **metrics, "seconds": time.perf_counter() - started, "peak_memory_mib": peak}
        self.journal.record(self._latest, SAMPLES, self.stage.samples)

    def _evaluate_if_due(self) -> None:
        examples = self.stage.setting.data.eval
        if examples is None or not self.schedule.evaluates_at(self.step):
            return
        with torch.no_grad(), self.stage.policy.evaluating():
            metrics = self.stage.evaluate([examples[index] for index in range(len(examples))])
        row = {"step": self.step, "eval_rows": len(examples)} | {
            f"eval_{name}": value for name, value in metrics.items()
        }
        self._latest = self._latest | row
        self.journal.record(row, EVAL_SAMPLES, self.stage.samples)

    def _save_is_due(self) -> bool:
        minutes = self.train.save_minutes
        overdue = world.any_rank(bool(minutes and time.monotonic() - self._saved_at > 60 * minutes))
        best_so_far = str(self._best.metric).startswith("eval_") and self._best.is_beaten_by(self._latest)
        return overdue or best_so_far or self.schedule.saves_at(self.step)

    def _save(self) -> None:
        if self.step == self._saved_step:
            return
        if self._best.is_beaten_by(self._latest):
            self._best = Best(self._best.metric, self.step, self._latest[str(self._best.metric)])
        with phase("save"):
            if world.is_leader():
                self.folder.flush()
            path = self.folder.checkpoints / f"step-{self.step}"
            saving.save_checkpoint(self.stage, path, self.step, self.identity | {"best": vars(self._best)})
            if world.is_leader():
                self.folder.prune(self.train.keep_checkpoints, self._best.step)
        self._saved_step, self._saved_at = self.step, time.monotonic()
