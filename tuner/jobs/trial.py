"""A job cut down to a trial: two steps at their largest, and a save."""

from dataclasses import dataclass, replace

import numpy as np

from tuner.jobs.job import Job
from tuner.training.schedule import RowOrder

STEPS = 2  # Adam's moments take their room in the first, so only the second shows the peak


@dataclass(frozen=True)
class _SameRows(RowOrder):
    chosen: tuple[int, ...]

    def indices(self, step: int) -> list[int]:
        return list(self.chosen)


def as_trial(job: Job) -> Job:
    recipe, data = job.recipe.model_copy(deep=True), replace(job.data, eval=None)
    recipe.train.save_steps, recipe.train.save_minutes, recipe.train.report_to = None, None, []
    if recipe.is_rl:
        recipe.rollout.min_new_tokens = recipe.rollout.max_new_tokens
        recipe.grpo.mask_truncated, recipe.grpo.resample = False, 0  # either could leave no update to measure
    order = _SameRows(**vars(job.schedule.order), chosen=tuple(_longest(job)))
    schedule = replace(job.schedule, recipe=recipe, order=order, total_steps=STEPS, critic_warmup_steps=0)
    return replace(job, recipe=recipe, data=data, schedule=schedule, setup=replace(job.setup, data=data))


def whole_run(job: Job) -> dict[str, float | None]:
    """The real run's counts of steps and saves, by which a trial's times are scaled up."""
    schedule, lengths = job.schedule, job.data.train.lengths
    return {
        "steps": schedule.total_steps,
        "saves": sum(schedule.saves_at(step) for step in range(1, schedule.total_steps + 1)),
        "save_minutes": job.recipe.train.save_minutes,
        "mean_share": float(lengths.mean() / lengths[_longest(job)].mean()),
    }


def _longest(job: Job) -> list[int]:
    return np.argsort(job.data.train.lengths, kind="stable")[::-1][: job.schedule.order.per_step].tolist()
