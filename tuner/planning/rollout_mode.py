"""Choose `rollout.mode: auto`, and refuse a tensor-parallel layout that cannot work."""

from dataclasses import replace
from typing import Any

from tuner.models.casting import cast_roles
from tuner.planning.hardware import Hardware
from tuner.planning.memory import estimate
from tuner.planning.setup import Setup
from tuner.planning.shapes import measure
from tuner.planning.tensor_parallel import possible_sizes, split_plan
from tuner.recipe.loading import changed
from tuner.recipe.schema import Recipe

Choice = tuple[str, int | None]  # a mode, and its tensor-parallel size


def choose(recipe: Recipe, world_size: int, gpu_bytes: int, ranks_per_node: int | None = None) -> Choice:
    """Return the fastest mode that fits these GPUs. `recipe` is resolved but for the mode and the size."""
    cast = cast_roles(recipe, None, shapes=True)
    hardware = Hardware(world_size, ranks_per_node or world_size, gpu_bytes)
    rollout = settled(Setup(recipe, cast, measure(cast), hardware)).recipe.rollout
    return rollout.mode, rollout.tensor_parallel_size


def settled(setup: Setup) -> Setup:
    """Fill in the fastest mode that fits. If none does, take the fastest of those that come closest."""
    if not setup.recipe.is_rl:
        return setup
    options = [
        replace(setup, recipe=changed(setup.recipe, {"rollout.mode": mode, "rollout.tensor_parallel_size": size}))
        for mode, size in _candidates(setup)
    ]
    return min(options, key=lambda option: max(estimate(option).peak, setup.hardware.usable_bytes))


def _candidates(setup: Setup) -> list[Choice]:
    """What the recipe leaves open, fastest first: a smaller team waits on fewer ranks for each layer."""
    recipe, rollout, per_node = setup.recipe, setup.recipe.rollout, setup.hardware.ranks_per_node
    if rollout.tensor_parallel_size:
        return [("tensor_parallel", rollout.tensor_parallel_size)]
    sizes = possible_sizes(setup.cast.hosts["policy"].config, per_node)
    split: list[Choice] = [("tensor_parallel", size) for size in sizes]
    if rollout.mode == "tensor_parallel":
        return split or [("tensor_parallel", max(2, per_node))]  # which `split_problems` refuses
    if rollout.mode != "auto":
        return [(rollout.mode, None)]
    if not (recipe.deepspeed and recipe.deepspeed.zero_stage == 3):
        return [("gathered", None)]
    return [("gathered", None), *split, ("sharded", None)]


def split_problems(recipe: Recipe, config: Any, ranks_per_node: int) -> list[str]:
    rollout = recipe.rollout
    if not recipe.is_rl or rollout.mode != "tensor_parallel":
        return []
    if recipe.model.quantize or not split_plan(config):
        what = "4-bit weights" if recipe.model.quantize else f"{config.model_type} models"
        return [f"rollout.mode: {what} cannot be split for tensor_parallel. Use gathered or sharded."]
    sizes = possible_sizes(config, ranks_per_node)
    if rollout.tensor_parallel_size in sizes:
        return []
    advice = f"These would do: {', '.join(map(str, sizes))}." if sizes else "No size would do: use gathered or sharded."
    return [
        f"rollout.tensor_parallel_size: {rollout.tensor_parallel_size} must divide the {ranks_per_node} ranks of a "
        f"node, and the model's heads and MLP. {advice}"
    ]
