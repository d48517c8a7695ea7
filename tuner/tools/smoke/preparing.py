"""Rewrite a pipeline into its rehearsal, and write the stand-ins that this needs."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.data.chat import chat_for_stage, model_for_stage
from tuner.distributed import world
from tuner.distributed.user_config import apply_user_config
from tuner.errors import InputError
from tuner.jobs.resolve import resolve
from tuner.recipe.loading import Pipeline, changed
from tuner.recipe.paths import input_paths
from tuner.recipe.schema import Recipe
from tuner.recipe.stages import final_folder
from tuner.runs.files import remove
from tuner.runs.folder import RunFolder
from tuner.tools.smoke import layout, shrinking
from tuner.tools.smoke.models import StandIns
from tuner.tools.smoke.notes import Notes
from tuner.tools.smoke.originals import Original
from tuner.tools.smoke.rows import Rows

FOLDER = "smoke"
STAND_INS = "stand-ins"


@dataclass(frozen=True)
class Rehearsal:
    pipeline: Pipeline
    notes: Notes


def prepare(pipeline: Pipeline, only: str | None = None) -> Rehearsal:
    if world.started_by_launcher():
        raise InputError("--smoke starts its own ranks. Run it once, without torchrun or another launcher.")
    notes = Notes()
    stages = {name: _as_really_run(pipeline, name, notes) for name in _chosen(pipeline, only)}
    group = math.lcm(*(recipe.rollout.tensor_parallel_size or 1 for recipe in stages.values()))
    ranks = max(group, layout.LEAST_RANKS)

    folder = Path(pipeline.output_dir, FOLDER)
    _clear(folder, stages)
    models, rows = StandIns(folder.absolute() / STAND_INS, notes), Rows(folder.absolute() / STAND_INS, notes)
    for name, recipe in stages.items():
        output_dir = str(folder / name if pipeline.multi else folder)
        changes = (
            models.changes(recipe, output_dir) | rows.changes(recipe) | layout.device_changes(recipe, ranks, notes)
        )
        stages[name] = changed(recipe, changes | {"output_dir": output_dir})
    models.write(group)

    whole = replace(pipeline, output_dir=str(folder), stages=stages)
    small = {name: _shrunk(whole, name, ranks, models, rows) for name in stages}
    return Rehearsal(replace(whole, stages=small), notes)


def _chosen(pipeline: Pipeline, only: str | None) -> list[str]:
    """A stage is rehearsed with those whose results it needs, since the real results do not fit a tiny model."""
    needed = {only} if only else set(pipeline.stages)
    for name, recipe in reversed(pipeline.stages.items()):
        if any(final_folder(recipe) in input_paths(pipeline.stages[later]) for later in needed):
            needed.add(name)
    return [name for name in pipeline.stages if name in needed]


def _as_really_run(pipeline: Pipeline, name: str, notes: Notes) -> Recipe:
    """Settle what depends on the real devices, before they are replaced."""
    hardware = layout.real_hardware(pipeline.stages[name], pipeline.path)
    recipe, start = apply_user_config(pipeline.stages[name], hardware.ranks), model_for_stage(pipeline, name)
    if not recipe.is_rl:
        return recipe
    if config := Original(start.name_or_path, start.revision, start.trust_remote_code).config():
        layout.check_split(recipe, config, hardware)
    return changed(recipe, layout.rollout_changes(recipe, start, hardware, notes))


def _clear(folder: Path, stages: dict[str, Recipe]) -> None:
    """Replace an earlier rehearsal, and nothing else."""
    for path in (path for recipe in stages.values() for path in input_paths(recipe)):
        if Path(path).resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{path} is an input, and lies in {folder}, which a rehearsal replaces. Move it.")
    if folder.is_dir() and not (folder / STAND_INS).is_dir() and any(folder.glob("[!.]*")):
        raise InputError(f"{folder} is not an earlier rehearsal. Move it, or choose another output_dir.")
    with RunFolder(folder).locked():
        for old in sorted(folder.glob("[!.]*"), key=lambda old: old.name == STAND_INS):  # the mark goes last
            remove(old)
        (folder / STAND_INS).mkdir()


def _shrunk(pipeline: Pipeline, name: str, ranks: int, models: StandIns, rows: Rows) -> Recipe:
    recipe, chat, start = pipeline.stages[name], chat_for_stage(pipeline, name), model_for_stage(pipeline, name)
    real = resolve(recipe.model_copy(update={"model": start}), ranks, on_gpu=False)
    longest = shrinking.checked_length(
        real, chat, models.has_real_tokenizer(start.name_or_path) and rows.are_real(real)
    )
    if real.model.rope_scaling:  # its factor may come from a length that is about to be cut
        recipe = changed(recipe, {"model.rope_scaling": real.model.rope_scaling.model_dump()})
    recipe = shrinking.shrunk(recipe, ranks)
    return changed(recipe, shrinking.data_changes(recipe, chat, longest))
