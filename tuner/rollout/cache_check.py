"""Choose how a model that runs on padded batches is sampled: recurrent layers often mishandle padding or a cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner import console
from tuner.distributed import world
from tuner.models.roles import Role
from tuner.models.self_check import difference, probe_rows, short_windows
from tuner.rollout.decoders import Decoder, Forward, PaddedDecoder, PlainDecoder

_WHOLE = 2**62


@torch.no_grad()
def padded_decoder(policy: Role) -> Callable[[Forward], Decoder]:
    """The fastest that gives the logits of whole passes. All ranks call this."""
    config = policy.backbone.config
    prompts = [row.ids[:-2] for row in probe_rows(config)]

    def forward(inputs: dict[str, Any], places: Tensor) -> Tensor:
        return policy(inputs, places)["logits"]

    def logits(decoder: Decoder) -> Tensor:
        first = decoder.prefill(prompts)
        decoder.keep([2, 1, 1, 0])
        return torch.cat([first, *(decoder.advance(world.tensor([token] * 4)) for token in (3, 4))])

    with policy.evaluating(), short_windows(policy.backbone.model):
        expected = logits(PlainDecoder(forward))
        for checked, used in ((8 * len(prompts), None), (_WHOLE, _WHOLE)):
            reason = difference(policy, lambda size=checked: logits(PaddedDecoder(forward, config, size)), expected)  # type: ignore[misc]
            if reason is None:
                return partial(PaddedDecoder, config=config, pass_tokens=used)
    console.warn(f"{policy.backbone.spec.name} is sampled without a cache, which is slow. With its cache, {reason}.")
    return PlainDecoder
