"""Decide what happens to what is already in a run's folders: refuse, resume or overwrite."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.distributed import world
from tuner.errors import InputError
from tuner.recipe.loading import Pipeline
from tuner.recipe.paths import input_paths
from tuner.runs.checkpoint import Checkpoint, DamagedError
from tuner.runs.folder import RunFolder


@dataclass(frozen=True)
class Request:
    """What the user asked of one pipeline."""

    pipeline: Pipeline
    names: tuple[str, ...]  # the stages to run
    resume: bool = False
    overwrite: bool = False
    trial: bool = False
    from_checkpoint: Path | None = None

    def folders(self) -> list[RunFolder]:
        """The top folder, if there are several stages, and then each stage's."""
        stages = [RunFolder(self.pipeline.stages[name].output_dir) for name in self.names]
        return [RunFolder(self.pipeline.output_dir), *stages] if self.pipeline.multi else stages


@dataclass(frozen=True)
class SupersededFolders:
    """The other folders of a recipe of several stages, which are cleared once its first stage has taken a step."""

    top: RunFolder
    recipe: dict[str, Any]
    later: list[RunFolder]

    def clear(self) -> None:
        for folder in self.later:
            if folder.has_progress():
                folder.retire()
        self.top.clear()
        self.top.write_recipe(self.recipe)


def check_folders(request: Request) -> None:
    """Refuse folders that the request would damage or cannot use. This changes nothing in them."""
    inputs = [Path(path).resolve() for recipe in request.pipeline.stages.values() for path in input_paths(recipe)]
    written = {Path(request.pipeline.stages[name].final).resolve() for name in request.names}
    for index, folder in enumerate(request.folders()):
        if strangers := folder.strangers(clearing=not request.resume or folder.is_retired()):
            raise InputError(f"output_dir: tuner did not write {strangers[0]}, and would replace it. Move it away.")
        if folder.has_progress() and not (request.resume or request.overwrite):
            raise InputError(
                f"{folder.path} has a run in it. Add --resume or --overwrite, or choose another output_dir."
            )
        if closed := folder.unwritable():
            raise InputError(f"output_dir: cannot write to {closed[0]}. Change its permissions, or move it away.")
        if request.pipeline.multi and index == 0 and folder.has_progress() and request.resume:
            raise InputError(f"--resume: {folder.path} holds a run of one stage, and this recipe has several.")
        for own in [*(path.resolve() for path in folder.own_paths()), folder.final.resolve()]:
            chained = own in written and request.pipeline.multi  # a later stage's input, which is written again first
            if not chained and (lost := next((path for path in inputs if path.is_relative_to(own)), None)):
                raise InputError(
                    f"{lost} is an input of this recipe, and this run would replace it. Choose another output_dir."
                )


def earlier_identity(folder: RunFolder) -> dict[str, Any] | None:
    """The identity of the run in a folder, from its newest readable manifest."""
    saves = [] if folder.is_retired() else [save for save in folder.saves() if save.is_sealed()]
    return max(saves, key=lambda save: save.step).state if saves else None  # at a tie, the checkpoint says more


def is_finished(folder: RunFolder, total_steps: int, together: bool = False) -> bool:
    try:
        final = Checkpoint(folder.final)
        if final.step != total_steps:
            return False
        final.verify(together)
    except DamagedError:
        return False
    return True


def starting_point(folder: RunFolder) -> Checkpoint | None:
    """Make the folder ready for the steps after its newest whole checkpoint, and return that. All ranks call this."""
    checkpoint = folder.newest_whole_checkpoint()
    if checkpoint is None and folder.final.exists():
        raise InputError(f"{folder.path} has a result but no checkpoint to go on from. {folder.ways_on()}")
    world.on_leader(lambda: folder.rewind(checkpoint.step if checkpoint else 0))
    return checkpoint
