"""What a stage says about itself as it starts and ends."""

import math

from tuner import console
from tuner.distributed import shards, world
from tuner.jobs.job import Job
from tuner.models.card import needs_export
from tuner.models.stored import record
from tuner.runs.folder import RunFolder
from tuner.training.stage import Stage


def before_loading(job: Job, step: int) -> None:
    recipe, ranks = job.recipe, job.layout.world_size
    place = f"{ranks} {'GPU' if world.on_gpu() else 'CPU'} rank{'s' * (ranks > 1)}"
    console.say(f"{job.name}: {job.schedule.total_steps} steps on {place}, into {recipe.output_dir}", style="bold")
    lines = [("rows", line) for line in job.data.report.lines()] + [("template", note) for note in job.chat.notes]
    lines.append(("batch", batch_arithmetic(job)))
    lines += [(role if recipe.stage != "reward" else "reward", job.cast.describe(role)) for role in job.cast.roles]
    if recipe.is_rl:
        size = recipe.rollout.tensor_parallel_size
        lines.append(("rollouts", recipe.rollout.mode + (f", in groups of {size}" if size else "")))
    if step:
        lines.append(("resuming", f"from step {step}"))
    for label, text in lines:
        _show(label, text)
    for warning in dict.fromkeys(job.cast.warnings):
        console.warn(warning)


def batch_arithmetic(job: Job) -> str:
    train, ranks = job.recipe.train, job.layout.world_size
    batch = train.global_batch_size or 0
    if train.micro_batch_size:
        micro = min(train.micro_batch_size, math.ceil(batch / ranks))
        passes = math.ceil(batch / ranks / micro)
        sign = "=" if ranks * passes * micro == batch else "in"
        text = f"{batch} rows per update {sign} {ranks} ranks x {passes} passes x {micro} rows"
    else:
        text = f"{batch} rows per update, over {ranks} ranks in passes of at most {train.micro_batch_tokens} tokens"
    if job.recipe.is_rl:
        group = f" x {job.recipe.grpo.group_size} responses" if job.recipe.stage == "grpo" else ""
        text = f"{job.recipe.rollout.prompts_per_step} prompts{group} per step; {text}"
    return text


def after_loading(stage: Stage) -> None:
    counts = {True: 0, False: 0}
    for engine in stage.setting.models.engines():
        for parameter in engine.module.parameters():
            quantized = getattr(parameter, "quant_state", None)
            counts[parameter.requires_grad] += (quantized.shape if quantized else shards.shape(parameter)).numel()
    _show("parameters", f"{counts[True]:,} trainable, {counts[False]:,} frozen")


def at_the_end(job: Job, folder: RunFolder) -> None:
    if world.is_leader():
        console.say(f"{job.name} is finished: {folder.final}", style="green")
        if reason := needs_export(record(str(folder.final))):
            console.say(f"Serving it needs `tuner export {folder.path} -o DIR` first: {reason}.")


def _show(label: str, text: str) -> None:
    console.say(f"  {label:<11}{text}")
