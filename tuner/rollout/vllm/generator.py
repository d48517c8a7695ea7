"""The generator for `rollout.mode: vllm`. Each node's first rank drives that node's servers, or rank 0 the user's."""

import resource
import shutil
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import chain
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

import torch

from tuner import console
from tuner.data.chat import Chat
from tuner.distributed import host, shards, signals, world
from tuner.distributed.partition import deal
from tuner.distributed.scratch import scratch_folder
from tuner.errors import StepError
from tuner.models import serving
from tuner.models.config import is_wrapped
from tuner.models.results import copy_processor
from tuner.models.roles import Role
from tuner.models.specs import DTYPES
from tuner.planning.hardware import host_bytes
from tuner.planning.vllm import cache_bytes
from tuner.recipe.schema import Rollout
from tuner.rollout.sampler import Request, Response
from tuner.rollout.vllm import checks
from tuner.rollout.vllm.completions import Completions
from tuner.rollout.vllm.process import ServerProcess
from tuner.rollout.vllm.replica import Replica, Weights

T = TypeVar("T")

_POLL_SECONDS = 0.2


class VllmGenerator:
    """`max_length` is the most tokens of a prompt with its response. Servers start with the first weights.

    `filters` says that some tokens cannot be drawn: by the settings, or by a limit on the vocabulary.
    """

    def __init__(self, policy: Role, settings: Rollout, chat: Chat, max_length: int, filters: bool) -> None:
        self.policy, self.settings, self.chat, self.max_length = policy, settings, chat, max_length
        backbone, vllm = policy.backbone, settings.vllm
        served = serving.Served.of(backbone, policy.spec.adapters)
        self._config, self._rank = served.config, served.rank(world.on_gpu())
        self._team = world.size() if vllm.url else world.local_size()  # ranks that share a folder of weights
        self._leads = world.rank() % self._team == 0
        self._cleanup = ExitStack()
        self._folder = Path()
        self._replicas: dict[int, Replica] = {}  # this rank's, by their number in the whole job
        self._count = 0  # over all ranks
        self._weights: Weights | None = None
        self._revision: int | None = None
        self._is_raw = filters  # vLLM's tempered log-probs are also those after any filter
        if vllm.url:
            needs = checks.Needs(backbone.spec, served, 0, filters)
            self._is_raw = world.on_leader(lambda: checks.check_servers(vllm.url or [], needs))

    def log_prob_temperature(self, temperature: float) -> float:
        return 1.0 if self._is_raw else temperature

    def update_weights(self) -> None:
        if self._revision == self.policy.engine.revision:
            return
        if not self._count:
            self._open()
        self._weights = weights = self._write_weights()
        self._revision = self.policy.engine.revision
        self._on_replicas(lambda _, replica: replica.update(weights))

    def generate(self, requests: list[Request]) -> list[Response]:
        self.update_weights()
        weights, prompts = self._weights, [tuple(request.prompt) for request in requests]
        assert weights
        shares = deal(list(map(len, prompts)), self._count, prompts)
        parts = self._on_replicas(lambda number, one: one.generate(weights, [requests[i] for i in shares[number]]))
        done = dict(zip(chain(*shares), chain(*parts), strict=True))
        return [done[index] for index in range(len(requests))]

    def close(self) -> None:
        self._cleanup.close()

    def _open(self) -> None:
        vllm, size = self.settings.vllm, self.settings.tensor_parallel_size or 1
        if self._leads:
            folder = scratch_folder(checks.weights_root(vllm), "tuner-vllm-", "rollout.vllm.weights_dir")
            self._folder = Path(self._cleanup.enter_context(folder))
            self._folder.chmod(0o755 if vllm.url else 0o700)  # the user's server may run as another user
        self._folder = world.gather(self._folder)[self._team_start]
        gpus = self._gpus()
        groups = [gpus[first : first + size] for first in range(0, len(gpus), size)] or [[]]
        per_team = len(vllm.url or groups)
        self._count, first = per_team * world.size() // self._team, per_team * world.rank() // self._team
        if not vllm.url:
            console.say("Starting vLLM.")
        if not self._leads:
            return
        with suppress(ValueError, OSError):  # each response under way is an open socket
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._config.save_pretrained(self._folder / "model")
        self.chat.save(self._folder / "model")
        copy_processor(self.policy.backbone.spec, self._folder / "model")
        for index, number in enumerate(range(first, first + per_team)):
            server = (
                vllm.url[index] if vllm.url else ServerProcess(vllm, self._flags(), groups[index], self._folder, number)
            )
            self._replicas[number] = Replica(
                server, Completions(self.settings, self.chat, self.policy.backbone.config.vocab_size)
            )
            self._cleanup.callback(self._replicas[number].close)

    @property
    def _team_start(self) -> int:
        return world.rank() - world.rank() % self._team

    def _gpus(self) -> list[str]:
        if not world.on_gpu():
            return []
        if own := self.settings.vllm.gpu_ids:
            return [host.users_gpus()[index] for index in own]
        return list(dict.fromkeys(world.gather(host.own_gpu_name())[self._team_start :][: self._team]))

    def _flags(self) -> list[str]:
        spec, settings, vllm = self.policy.backbone.spec, self.settings, self.settings.vllm
        flags: dict[str, Any] = {
            "hf-config-path": self._folder / "model",
            "tokenizer": self._folder / "model",
            "revision": self._rank is not None and spec.revision,
            "trust-remote-code": spec.trust_remote_code,
            "dtype": str(DTYPES[spec.dtype]).removeprefix("torch."),
            "language-model-only": is_wrapped(spec.config),
            "generation-config": "vllm",
            "logprobs-mode": "raw_logprobs" if self._is_raw else "processed_logprobs",
            "max-model-len": self.max_length,
            "max-num-seqs": settings.batch_rows,
            "tensor-parallel-size": settings.tensor_parallel_size,
            "gpu-memory-utilization": vllm.memory_share,
            "enforce-eager": not (settings.cuda_graphs and world.on_gpu()),
            "enable-sleep-mode": vllm.sleep and world.on_gpu(),
            "enable-lora": bool(self._rank),
            "max-lora-rank": self._rank and min(rank for rank in serving.LORA_RANKS if rank >= self._rank),
            "disable-uvicorn-access-log": True,
        }
        if not world.on_gpu():  # on a GPU, vLLM measures what its share leaves
            weights = sum(shards.shape(one).numel() * one.itemsize for one in self.policy.backbone.parameters())
            flags["kv-cache-memory-bytes"] = round(cache_bytes((vllm.memory_share or 0) * host_bytes(), weights, False))
        words = ([f"--{name}"] + [str(value)] * (value is not True) for name, value in flags.items() if value)
        return [*(word for pair in words for word in pair), *vllm.args]

    def _write_weights(self) -> Weights:
        """The servers have read the last version, so its files make room first."""
        name, base = f"tuner-{world.broadcast(uuid.uuid4().hex)}", self.policy.backbone.spec.name
        if self._rank == 0:
            return Weights(name, base)
        folder = self._folder / name
        if self._leads:
            if self._weights:
                shutil.rmtree(self._folder / self._weights.name)
            folder.mkdir()
        world.barrier()
        self.policy.engine.settle()
        if self._rank:
            serving.write_adapter(folder if self._leads else None, self.policy)
        else:
            serving.write_merged(folder, self.policy, self._team)
            if self._leads:
                copy_processor(self.policy.backbone.spec, folder)
        return Weights(name, base, adapter=folder) if self._rank else Weights(name, str(folder), whole=folder)

    def _on_replicas(self, action: Callable[[int, Replica], T]) -> list[T]:
        """Run `action` on all replicas at once. The ranks keep meeting, so none times out or misses a stop."""
        if world.on_gpu():  # a server on the same GPUs counts on the room that the trainer is not using
            torch.cuda.empty_cache()
        world.barrier()
        with ThreadPool(max(1, len(self._replicas))) as pool:
            work = pool.starmap_async(action, self._replicas.items())
            while True:
                work.wait(_POLL_SECONDS)
                if world.any_rank(signals.requested()):
                    raise signals.Abandoned
                if not world.any_rank(not work.ready()):
                    break
        try:
            outcomes: list[Any] = work.get()
        except StepError as error:
            outcomes = [error]
        outcomes = [outcome for part in world.gather(outcomes) for outcome in part]
        if errors := [outcome for outcome in outcomes if isinstance(outcome, StepError)]:
            raise errors[0]
        return outcomes
