"""`tuner train --smoke`: rehearse a recipe on CPU ranks, with tiny stand-ins for its models."""

import os
from unittest.mock import patch

from tuner.jobs.pipeline import train
from tuner.recipe.loading import Pipeline
from tuner.tools.smoke.preparing import Rehearsal, prepare
from tuner.tools.smoke.reloading import check_stage

__all__ = ["Rehearsal", "check", "prepare", "smoke"]


def smoke(pipeline: Pipeline, only: str | None = None) -> None:
    # Saving a stand-in makes transformers import DeepSpeed, which warns on stdout if it has to guess the device.
    with patch.dict(os.environ, TUNER_DEVICE="cpu", DS_ACCELERATOR="cpu"):
        rehearsal = prepare(pipeline, only)
        rehearsal.notes.show()
        train(rehearsal.pipeline)
    check(rehearsal)


def check(rehearsal: Rehearsal) -> None:
    for recipe in rehearsal.pipeline.stages.values():
        check_stage(recipe)
    print(f"The rehearsal passed. Its run is in {rehearsal.pipeline.output_dir}.")
    if absent := rehearsal.notes.absent:
        print(f"It could not check, and the real run needs: {', '.join(absent)}.")
