"""`tuner train`, in the process that the user started: check everything, claim the folders, launch the ranks."""

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TypeVar

from tuner import console
from tuner.distributed import launch, signals, world
from tuner.distributed.nodes import Topology, topology_of
from tuner.errors import InputError, Stopped
from tuner.jobs import branching, origins
from tuner.jobs.folders import Request, SupersededFolders, check_folders, earlier_identity, is_finished
from tuner.jobs.preflight import check_stage
from tuner.jobs.worker import Task, run_tasks
from tuner.models import stored, weight_files
from tuner.models.loading import check_base_layers
from tuner.models.specs import BackboneSpec
from tuner.recipe import checks
from tuner.recipe.loading import Pipeline
from tuner.runs.checkpoint import Checkpoint
from tuner.runs.contents import RECIPE
from tuner.runs.folder import RunFolder
from tuner.user_code import ScriptObjects

T = TypeVar("T")


def train(
    pipeline: Pipeline,
    *,
    resume: bool = False,
    overwrite: bool = False,
    only: str | None = None,
    from_checkpoint: Path | None = None,
) -> None:
    """Run every stage, or `only` one, and print the folder of each result."""
    run_command([Request(pipeline, tuple(pipeline.selected(only)), resume, overwrite, from_checkpoint=from_checkpoint)])


def train_all(pipelines: Sequence[Pipeline], *, resume: bool = False, overwrite: bool = False) -> None:
    """Run several recipes one after another. Those with equal `launch` keys share one start of the ranks."""
    run_command([Request(pipeline, tuple(pipeline.stages), resume, overwrite) for pipeline in pipelines])


def run_command(requests: list[Request]) -> None:
    requests = [origins.from_its_stage(request) for request in requests]
    if run_requests(requests, _command):
        print(*(Path(request.pipeline.stages[name].final) for request in requests for name in request.names), sep="\n")


def run_requests(requests: list[Request], again_with: Callable[[str], str] | None) -> bool:
    """Return whether this process is the one to show the outcome. `again_with` words a repeat with another flag."""
    first = topology_of(requests[0].pipeline.stages[requests[0].names[0]].launch)
    if first.external:
        world.join(first.timeout)
        console.stderr().quiet = not world.is_leader()
    before = _recipe_mtime(requests[0])
    try:
        with signals.stoppable(), ExitStack() as locks:
            tasks = [task for request in requests for task in _prepare(request, first, locks)]
            for topology, group in groupby(tasks, key=lambda task: task.topology):
                if not topology.external and signals.requested():  # it came as the last launch was finishing
                    raise Stopped("Stopped between two stages.")
                launch.run(topology, run_tasks, list(group))
    except Stopped as stop:
        if not again_with:
            raise Stopped(f"The {'trial' if requests[0].trial else 'rehearsal'} was stopped.") from None
        if requests[0].overwrite and before and _recipe_mtime(requests[0]) == before:
            raise Stopped(f"{stop} The earlier run is as it was. To replace it: {again_with('overwrite')}") from None
        raise Stopped(f"{stop} To go on: {again_with('resume')}") from None
    return first.shows_outcome()


def _prepare(request: Request, first: Topology, locks: ExitStack) -> list[Task]:
    def on_first_node(action: Callable[[], T]) -> T | None:
        return world.on_leader(action) if first.node_rank == 0 or first.external else None

    def claim() -> None:
        for folder in request.folders():
            if folder.path.exists():
                locks.enter_context(folder.locked())
                claimed.append(folder.path)
        check_folders(request)

    def start() -> SupersededFolders | None:
        """Clear the folders that hold no progress. The others are replaced once the new run has taken a step."""
        folders = request.folders()
        kept = [folder for folder in folders if folder.has_progress() and not request.trial]
        for folder in folders:
            if folder.path not in claimed:
                locks.enter_context(folder.locked())
            if not (request.resume or folder in kept or (kept and folder is folders[0])):
                folder.clear()
        if not request.pipeline.multi:
            return None
        origins.copy_stages(request.pipeline, lent)
        if kept and not request.resume:
            return SupersededFolders(folders[0], request.pipeline.dump(), folders[2:])
        folders[0].write_recipe(request.pipeline.dump())
        return None

    claimed: list[Path] = []
    on_first_node(claim)
    folder = RunFolder(request.pipeline.stages[request.names[0]].output_dir)
    origin = origins.origin_of(folder, request.from_checkpoint, request.resume)
    lent = world.on_leader(lambda: origins.earlier_stages(request, origin) if origin else {})
    tasks = _check_stages(replace(request, pipeline=origins.reading(request.pipeline, lent)), origin)
    tasks = [replace(task, recipe=request.pipeline.stages[task.name]) for task in tasks]
    return [replace(tasks[0], superseded=on_first_node(start), origin=origin.path if origin else None), *tasks[1:]]


def _check_stages(request: Request, origin: Checkpoint | None) -> list[Task]:
    pipeline = request.pipeline
    if problems := pipeline.missing_inputs(request.names):
        raise InputError(*problems)
    tasks: list[Task] = []
    pending: set[str] = set()  # the stages that will write a result
    specs: list[BackboneSpec] = []
    for name in request.names:
        recipe = pipeline.stages[name]
        folder, topology = RunFolder(recipe.output_dir), topology_of(recipe.launch)
        for warning in [*checks.warnings(recipe), *_ignored_launch_keys(recipe.launch.nproc, topology)]:
            console.warn(warning)
        earlier = earlier_identity(folder) if request.resume else None
        awaited = [key for key, link in pipeline.links(name).items() if link.name in pending]
        leaving = branching.leaving(origin) if origin and name == request.names[0] else None
        try:
            job = check_stage(pipeline, name, topology, awaited, leaving or earlier)
        except InputError as error:
            problems += error.problems
            pending.add(name)
            continue
        if earlier and awaited:
            problems.append(
                f"Stage {name} started from a result that is about to change. Run it anew: --only {name} --overwrite"
            )
        if not (earlier and is_finished(folder, job.schedule.total_steps, together=True)):
            pending.add(name)
            specs += job.placement.backbones.values()
        tasks.append(Task(name, recipe, topology, request.resume, request.trial, ScriptObjects(recipe.named_code())))
    if problems:
        raise InputError(*problems)
    fetch_weights(specs)
    return tasks


def fetch_weights(specs: list[BackboneSpec]) -> None:
    """Call this before the ranks start: here progress bars show, and no launch.timeout is running."""
    bases = {(spec.name, spec.revision): spec for spec in specs}
    for base, spec in bases.items():
        stored.download_weights(*base)
        weight_files.stored_tensors(spec)
    for spec in specs:
        check_base_layers(spec)


def _ignored_launch_keys(nproc: int | None, topology: Topology) -> list[str]:
    if topology.external and nproc not in (None, topology.nproc):
        return [f"launch.nproc is {nproc}, but the launcher has started {topology.nproc} ranks on this node."]
    return []


def _recipe_mtime(request: Request) -> int | None:
    """When the first folder last got a new run's recipe."""
    path = request.folders()[0].path / RECIPE
    return path.stat().st_mtime_ns if os.path.exists(path) else None  # noqa: PTH110 - Path.exists may raise


def _command(flag: str) -> str:
    arguments = [word for word in sys.argv[1:] if word not in ("--resume", "--overwrite")]
    return shlex.join(["tuner", *(word for word in arguments if not word.startswith("--local")), f"--{flag}"])
