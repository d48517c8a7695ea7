"""Estimate a step's seconds, by phase, from the operations and bytes of one rank."""

import math

from tuner.planning import vllm
from tuner.planning.activations import FP32
from tuner.planning.memory import PREFILL_TOKENS
from tuner.planning.setup import Setup
from tuner.planning.state import State
from tuner.recipe.kinds import FROZEN_ROLES

UNREAD_SHARE = 1 / 4  # of its limit, for the length of a prompt or row that was not read

LAYER_OPERATIONS = 60  # that Python launches in a layer's forward pass, and 8 more for each LoRA product
DECODE_KERNELS = 32  # in a layer, for one token, as benchmarks/counts.py finds on a GPU
ZERO3_SECONDS = 3e-3  # DeepSpeed's hooks, for each layer that it gathers
NVME_BYTES = 3e9  # per second and rank
FILE_BYTES = 1.5e9  # per second and rank, through shared memory
ADAM_BYTES = 28  # read and written for each trained weight
HOST_ADAM_WEIGHTS = 5e8  # per second and rank


def step_seconds(setup: Setup, longest: bool = False) -> dict[str, float]:
    """For rows of the mean length, or else the `longest`. Every response runs to `rollout.max_new_tokens`."""
    step = _Step(setup, setup.row_tokens if longest else mean_row_tokens(setup))
    seconds = {"rollout": step.rollout(), "scoring": step.scoring(), "update": step.update()}
    return {name: value for name, value in seconds.items() if value}


def mean_row_tokens(setup: Setup) -> float:
    response = setup.recipe.response_length
    if setup.data:
        return float(setup.data.train.lengths.mean()) + response
    return (setup.row_tokens - response) * (1 if setup.recipe.data.packing else UNREAD_SHARE) + response


class _Step:
    def __init__(self, setup: Setup, row_tokens: float) -> None:
        self.setup, self.recipe, self.roles = setup, setup.recipe, setup.placement.roles
        self.hardware, self.speeds, self.states = setup.hardware, setup.hardware.speeds, setup.states()
        self.row_tokens = row_tokens
        self.response = self.recipe.response_length
        self.rows = setup.responses if self.recipe.is_rl else setup.update_rows
        self.updates = self.recipe.update_epochs * math.ceil(self.rows / setup.update_rows)

    def rollout(self) -> float:
        if not self.recipe.is_rl:
            return 0
        rollout, state = self.recipe.rollout, self.states["policy"]
        tp_size = self.hardware.ranks_per_node if rollout.vllm.url and self.hardware.on_gpu else self.setup.tp_size
        share = math.ceil(self.rows / self.setup.samplers)
        batches = math.ceil(share / (rollout.batch_rows or share))
        prompt = self.row_tokens - self.response
        # The responses to one prompt share its prefill.
        tokens = math.ceil(share * (rollout.prompts_per_step or 0) / self.rows) * prompt
        sums = 2 * state.shape.layers * 2 * state.shape.layer.width * state.shape.itemsize * (tp_size - 1) / tp_size
        seconds = tokens * (sum(self._token_seconds("policy", prompt)) / tp_size + sums / self.speeds.link)
        forwards = batches * (self.response - 1)
        seconds += forwards * self._decode_step(state, share / batches, prompt + self.response / 2, tp_size)
        if self.recipe.uses_vllm:
            return seconds + self._weight_update(state)
        if rollout.mode == "sharded":
            forwards += max(batches, math.ceil(tokens / PREFILL_TOKENS[self.hardware.on_gpu]))
            return seconds + forwards * self._gather(state)
        return seconds + self._gather(state) * (rollout.mode == "gathered" or state.shape.policy_adapters == 0)

    def scoring(self) -> float:
        """The forward passes without gradients."""
        recipe = self.recipe
        roles = [role for role in self.roles if role in FROZEN_ROLES]
        rollout = recipe.rollout
        is_stale = recipe.model.dtype != "fp32" and ("critic" in self.roles or self.updates > 1)
        if recipe.is_rl and (is_stale or rollout.correction or rollout.max_sampler_kl):
            roles += ["policy"] * (1 + (recipe.uses_vllm and rollout.filters and rollout.temperature != 1))
        roles += [role for role in recipe.kind.extra_passes if role in self.roles]
        return sum(self._role_seconds(role, self.rows) for role in roles)

    def update(self) -> float:
        rows, trained = self.setup.update_rows, [role for role in ("critic", "policy") if role in self.roles]
        trained += ["policy"] * bool(self.recipe.ppo.ptx_data)
        seconds = sum(self._role_seconds(role, rows, training=True) for role in trained)
        seconds += sum(map(self._optimizer_step, self.states.values()))
        values = self._role_seconds("critic", self.rows) if "critic" in self.roles and self.updates > 1 else 0
        return self.updates * seconds + values

    def _weight_update(self, state: State) -> float:
        """Seconds to write vLLM's weights and have them read, and to move them out and in again if it sleeps."""
        whole, sent = state.shape.total * state.shape.itemsize, vllm.sent_bytes(self.setup)
        seconds = sent / whole * self._gather(state) + 2 * sent / self.hardware.ranks_per_node / FILE_BYTES
        sleeps = self.recipe.rollout.vllm.sleep and self.hardware.on_gpu
        return seconds + (1 + 2 * whole / self.setup.tp_size / self.speeds.host_link if sleeps else 0)

    def _role_seconds(self, role: str, rows: int, training: bool = False) -> float:
        """Seconds for a role's micro-batches. A GPU overlaps compute, traffic and Python; a CPU adds them up."""
        state, train, setup = self.states[self.roles[role].backbone], self.recipe.train, self.setup
        shape, own = state.shape, setup.per_rank(rows)
        tokens = own * self.row_tokens
        matmuls, rest = self._token_seconds(role, self.row_tokens / setup.sequences_per_row)
        needed = own / train.micro_batch_size if train.micro_batch_size else tokens / (train.pass_tokens or 1)
        micro_batches = min(math.ceil(needed), own)
        targets = 0 if role == "reward" or self.roles[role].head else own * (self.response or self.row_tokens)
        head = 2 * targets * shape.layer.width * shape.vocabulary / self._flops(state)
        compute, sweeps = tokens * (matmuls + rest) + head, 1
        if training:
            whole = bool(setup.placement.backbones[state.name].rate)  # the base's weights need gradients too
            backward = tokens * ((1 + whole) * matmuls + 2 * rest) + (2 + whole) * head
            compute += backward + (compute - head) * train.gradient_checkpointing
            sweeps = 2 + train.gradient_checkpointing
        python = sweeps * shape.layers * self.speeds.launch * (LAYER_OPERATIONS + 8 * self._adapted(role)[0])
        python += sweeps * shape.layers * ZERO3_SECONDS * (state.zero.stage == 3)
        traffic = (1 + training) * self._gather(state) + training * self._reduce(state) * ((state.zero.stage or 0) > 1)
        parts = (compute, micro_batches * python, micro_batches * traffic)
        return max(parts) if self.hardware.on_gpu else sum(parts)

    def _decode_step(self, state: State, rows: float, length: float, tp_size: int) -> float:
        """Seconds for one token: a read of all weights and the KV cache, and the start-up of each small kernel."""
        shape, layer, speeds, rollout = state.shape, state.shape.layer, self.speeds, self.recipe.rollout
        head = layer.width * shape.vocabulary
        weights = shape.layers * layer.parameters / tp_size + head
        cache = 2 * shape.layers * rows * min(length, layer.window or length) * layer.keys / tp_size
        logits = 20 * rows * shape.vocabulary * FP32
        seconds = ((weights + cache) * shape.itemsize + logits) / speeds.memory
        seconds += 2 * rows * (shape.layers * layer.visited / tp_size + head) / self._flops(state)
        seconds += shape.layers * (DECODE_KERNELS * speeds.kernel + 2 * speeds.all_reduce * (tp_size > 1))
        python = shape.layers * LAYER_OPERATIONS * speeds.launch
        if not self.hardware.on_gpu:
            return seconds + python
        has_graphs = rollout.cuda_graphs and (layer.unpadded or self.recipe.uses_vllm) and rollout.mode != "sharded"
        return seconds if has_graphs else max(seconds, python)

    def _token_seconds(self, role: str, length: float) -> tuple[float, float]:
        """One token's forward pass through all layers: in matmuls with weights, and in attention and the rest."""
        state = self.states[self.roles[role].backbone]
        shape, layer = state.shape, state.shape.layer
        seen = min(length / 2, layer.window or length)
        attention = 2 * 4 * seen * layer.queries / self._flops(state)  # at half the rate of a plain product
        # Numbers read and written: by norms and sums, by rope, by the activation, and by LoRA's scaling and adding.
        moved = 40 * layer.width + 10 * (layer.queries + layer.keys) + 5 * layer.mlp + 7 * self._adapted(role)[1]
        rest = attention + moved * shape.itemsize / self.speeds.memory * (1 if self.hardware.on_gpu else 0.5)
        return 2 * shape.layers * layer.visited / self._flops(state), shape.layers * rest

    def _adapted(self, role: str) -> tuple[int, int]:
        """How many LoRA products a role has in a layer, and the sum of their output widths."""
        spec = self.roles[role]
        outputs = self.states[spec.backbone].shape.layer.lora_outputs
        widths = [width for name in spec.adapters for width in outputs.get(name, ())]
        return len(widths), sum(widths)

    def _flops(self, state: State) -> float:
        return self.speeds.flops / (13 if self.hardware.on_gpu and state.shape.itemsize == FP32 else 1)

    def _gather(self, state: State) -> float:
        """Seconds to all-gather every weight once."""
        if state.zero.stage != 3:
            return 0
        size = state.shape.total * state.shape.itemsize
        source = {"cpu": self.speeds.host_link, "nvme": NVME_BYTES}.get(state.zero.offload_param, math.inf)
        return self._exchange(size) + size / self.hardware.ranks / source

    def _reduce(self, state: State) -> float:
        size = state.shape.trained * state.shape.itemsize
        return self._exchange(size) + state.zero.offloads * size / self.hardware.ranks / self.speeds.host_link

    def _exchange(self, size: float) -> float:
        """Seconds to all-gather or reduce-scatter `size` bytes. Between nodes, each rank carries a part of them."""
        ranks, per_node = self.hardware.ranks, self.hardware.ranks_per_node
        rate = min(self.speeds.link, per_node * self.speeds.network) if ranks > per_node else self.speeds.link
        return size * (ranks - 1) / ranks / rate

    def _optimizer_step(self, state: State) -> float:
        zero, own = state.zero, state.shape.trained / state.zero.optimizer_parts
        seconds = own / HOST_ADAM_WEIGHTS if zero.offloads else own * ADAM_BYTES / self.speeds.memory
        seconds += own * ADAM_BYTES / NVME_BYTES * (zero.offload_optimizer == "nvme")
        return seconds + self._reduce(state) * {3: 0, 2: 1}.get(zero.stage or 0, 2)
