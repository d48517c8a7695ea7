"""An exponential moving average of the policy's trained weights, in fp32, for export only."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tuner.distributed import shards, world
from tuner.models.roles import Role


class MovingAverage:
    """Each tensor lives in the host memory of one rank."""

    def __init__(self, policy: Role, decay: float) -> None:
        self._engine, self._decay = policy.engine, decay
        self.parameters = policy.backbone.trained("policy")
        self._owners = {parameter: index % world.size() for index, parameter in enumerate(self.parameters.values())}
        self._own: dict[nn.Parameter, Tensor] = {}
        self.load(lambda name: self._engine.read(self.parameters[name]))

    def load(self, read: Callable[[str], Tensor]) -> None:
        for name, parameter in self.parameters.items():
            value = read(name)
            if self._owners[parameter] == world.rank():
                self._own[parameter] = value.to("cpu", copy=True)

    def update(self) -> None:
        for parameter in self.parameters.values():
            value = self._engine.read(parameter)
            if parameter in self._own:
                self._own[parameter].lerp_(value.cpu(), 1 - self._decay)

    def read(self, parameter: nn.Parameter) -> Tensor:
        own = self._own.get(parameter)
        value = (torch.empty(shards.shape(parameter)) if own is None else own).to(world.device())
        if world.size() > 1:
            dist.broadcast(value, self._owners[parameter])
        return value
