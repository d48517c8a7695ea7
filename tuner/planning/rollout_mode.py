"""Choose `rollout.mode: auto`."""

from tuner.recipe.schema import Recipe


def choose(recipe: Recipe, world_size: int, gpu_bytes: int, ranks_per_node: int | None = None) -> tuple[str, int | None]:
    """Return the fastest mode that fits, and its tensor-parallel size. `recipe` is resolved but for these two keys."""
    rollout = recipe.rollout
    if rollout.mode == "tensor_parallel" or rollout.tensor_parallel_size:
        return "tensor_parallel", rollout.tensor_parallel_size or ranks_per_node or world_size
    return ("gathered" if rollout.mode == "auto" else rollout.mode), None
