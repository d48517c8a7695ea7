"""Run a function on every rank, and end as one: with its result, or with the first cause of failure.

Ranks report through files in a private folder, so that the cause is shown once and not once per rank.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from tuner import console
from tuner.distributed import nodes, signals, world
from tuner.distributed.nodes import Layout
from tuner.distributed.orphans import CONTROL, SUPERVISOR
from tuner.errors import RunError, Stopped, StoppedAndSaved

T = TypeVar("T")

GRACE_SECONDS = 10  # for ranks to wind down by themselves after a clean stop


def run(layout: Layout, function: Callable[..., T], *arguments: Any) -> T:
    """Return the result of this node's first rank. `function` must be importable, and `arguments` picklable."""
    if layout.external:
        world.join(layout.timeout)
        return function(*arguments)
    if layout.world_size == 1:
        if layout.gpu_ids:
            torch.cuda.set_device(layout.gpu_ids[0])
        return function(*arguments)
    port, _meeting = nodes.roll_call(layout) if layout.nnodes > 1 else (layout.master_port or nodes.free_port(), None)
    with tempfile.TemporaryDirectory(prefix="tuner-") as name:
        control = Path(name)
        with (control / "call").open("wb") as file:
            pickle.dump((sys.path, layout.timeout), file)
            pickle.dump((function, arguments), file)
        torchrun = subprocess.Popen(
            _command(layout, port), env=_environment(layout, control), stdin=subprocess.DEVNULL, start_new_session=True
        )
        return _Supervisor(torchrun, control, layout).wait()


def _command(layout: Layout, port: int) -> list[str]:
    options = {
        "nproc-per-node": layout.nproc,
        "nnodes": layout.nnodes,
        "node-rank": layout.node_rank,
        "master-addr": layout.master_addr,
        "master-port": port,
        # A scheduler signals torchrun too. It passes that on, and by default kills the ranks 30 s later, mid-save.
        "signals-to-handle": "SIGTERM,SIGINT,SIGUSR1,SIGHUP",
        "shutdown-timeout": max(int(layout.timeout), 600),
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    return [sys.executable, "-m", "tuner.distributed.torchrun", *flags, "-m", "tuner.distributed.rank"]


def _environment(layout: Layout, control: Path) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // layout.nproc)), "TORCH_CPP_LOG_LEVEL": "ERROR"}
    if layout.nnodes > 1 and (interface := nodes.interface_to(layout.master_addr)):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    environment = defaults | dict(os.environ) | {CONTROL: str(control), SUPERVISOR: str(os.getpid())}
    if layout.gpu_ids:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible[i] if visible[0] else str(i) for i in layout.gpu_ids)
    return environment


class _Supervisor:
    def __init__(self, torchrun: subprocess.Popen[bytes], control: Path, layout: Layout) -> None:
        self.torchrun, self.control = torchrun, control
        self.ranks = range(layout.node_rank * layout.nproc, (layout.node_rank + 1) * layout.nproc)
        self.processes: dict[int, psutil.Process | None] = {}
        self.interrupts = 0

    def wait(self) -> Any:
        try:
            with signals.handled_by(self._pass_on):
                while len(outcomes := self._outcomes()) < len(self.ranks) and not _has_failure(outcomes):
                    time.sleep(0.1)
                if not _has_failure(outcomes):
                    with suppress(subprocess.TimeoutExpired):
                        self.torchrun.wait(GRACE_SECONDS)
        finally:
            self._kill()
        errors = sorted((outcome for outcome in outcomes.values() if isinstance(outcome[1], Exception)), key=_when)
        if errors:
            raise errors[0][1]
        return outcomes[self.ranks[0]][1]

    def _pass_on(self, number: int) -> None:
        self.interrupts += number == signal.SIGINT
        if self.interrupts > 1 or len(self.processes) < len(self.ranks):
            raise Stopped("Stopped without a new checkpoint.")
        signals.note(number)
        console.say("Stopping after a save." + (" Press Ctrl-C again to skip it." if self.interrupts else ""))
        for process in filter(None, self.processes.values()):
            with suppress(psutil.Error):
                process.send_signal(signal.SIGUSR1)

    def _outcomes(self) -> dict[int, tuple[float, Any]]:
        """Return when each finished rank ended, and its result or error."""
        launcher_ended = self.torchrun.poll() is not None
        outcomes = {}
        for rank in self.ranks:
            died = self._has_died(rank)  # asked first: a rank writes its outcome before it exits
            if (path := self.control / f"outcome-{rank}").exists():
                outcomes[rank] = pickle.loads(path.read_bytes())
            elif died:
                causes = "Host memory may have run out (see `tuner plan`), or NCCL gave up after launch.timeout."
                outcomes[rank] = (0.0, RunError(f"Rank {rank} was killed, or crashed. {causes}"))
            elif launcher_ended and rank not in self.processes:
                log = self.control / "torchrun.log"
                reason = log.read_text()[-2000:] if log.exists() else "torchrun was killed."
                outcomes[rank] = (time.time(), RunError(f"Rank {rank} did not start. {reason}"))
        return outcomes

    def _has_died(self, rank: int) -> bool:
        try:
            if rank not in self.processes and (path := self.control / f"pid-{rank}").exists():
                self.processes[rank] = None
                self.processes[rank] = psutil.Process(int(path.read_text()))
            if rank not in self.processes:
                return False
            process = self.processes[rank]
            return process is None or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def _kill(self) -> None:
        doomed: list[psutil.Process] = []
        if self.torchrun.poll() is None:
            with suppress(psutil.Error):
                doomed = psutil.Process(self.torchrun.pid).children(recursive=True)
        self.torchrun.kill()
        for process in [*doomed, *filter(None, self.processes.values())]:
            with suppress(psutil.Error):
                process.kill()
        self.torchrun.wait()


def _when(outcome: tuple[float, Any]) -> float:
    return outcome[0]


def _has_failure(outcomes: dict[int, tuple[float, Any]]) -> bool:
    """Whether a rank ended in a way that may leave the others waiting for it."""
    return any(isinstance(end, Exception) and not isinstance(end, StoppedAndSaved) for _, end in outcomes.values())
