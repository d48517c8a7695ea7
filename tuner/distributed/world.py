"""This process's place among the ranks, and the collectives on plain Python values that the rest is built on.

With no process group, everything here describes a world of one.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tuner.errors import TunerError

T = TypeVar("T")

_host_group: Any = None  # gloo, so that small values need no GPU
_timeout: timedelta | None = None  # new groups do not inherit it


def on_gpu() -> bool:
    return os.environ.get("TUNER_DEVICE") != "cpu" and torch.cuda.is_available()


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu() else torch.device("cpu")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_leader() -> bool:
    return rank() == 0


def started_by_launcher() -> bool:
    """Whether torchrun, `deepspeed` or `accelerate launch` made this process a rank."""
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def join(timeout: float) -> None:
    """Meet the other ranks that the launcher started."""
    global _host_group, _timeout
    if dist.is_initialized():
        return
    if on_gpu():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    _timeout = timedelta(seconds=timeout)
    dist.init_process_group("nccl" if on_gpu() else "gloo", timeout=_timeout, device_id=device() if on_gpu() else None)
    _host_group = dist.new_group(backend="gloo", timeout=_timeout)


def join_alone() -> None:
    """Give a lone process the group that DeepSpeed insists on."""
    if not dist.is_initialized():
        os.environ["LOCAL_RANK"] = str(device().index or 0)
        dist.init_process_group("nccl" if on_gpu() else "gloo", store=dist.HashStore(), rank=0, world_size=1)


def gather(value: T) -> list[T]:
    """Return every rank's value, in rank order."""
    if size() == 1:
        return [value]
    values: list[Any] = [None] * size()
    dist.all_gather_object(values, value, group=_host_group)
    return values


def broadcast(value: T, source: int = 0) -> T:
    if size() == 1:
        return value
    box = [value]
    dist.broadcast_object_list(box, src=source, group=_host_group)
    return box[0]


def any_rank(flag: bool) -> bool:
    if size() == 1:
        return flag
    flags = torch.tensor(int(flag))
    dist.all_reduce(flags, group=_host_group)
    return bool(flags)


def barrier() -> None:
    any_rank(False)


def on_leader(action: Callable[[], T]) -> T:
    """Run `action` on rank 0 alone. Every rank gets its result, or its refusal."""
    outcome: Any = None
    if is_leader():
        try:
            outcome = action()
        except TunerError as error:
            outcome = error
    outcome = broadcast(outcome)
    if isinstance(outcome, TunerError):
        raise outcome
    return outcome


@cache
def neighbours(group_size: int) -> Any:
    """Split the ranks into groups of consecutive ones, and return this rank's process group."""
    return dist.new_subgroups(group_size, timeout=_timeout)[0]


def new_group() -> Any:
    return dist.new_group(timeout=_timeout)
