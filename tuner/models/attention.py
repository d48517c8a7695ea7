"""Attention over sequences that lie end to end in one row, so that nothing is computed on padding.

transformers builds no mask for an attention function that it does not know, and passes keyword arguments down to it.
The `layout` argument says which tokens see which.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from tuner.models.internals import takes_any_attention

UNPADDED = "tuner_unpadded"
QUERY_CHUNK = 256  # bounds an explicit mask, which would otherwise grow with the square of the length


class Layout(Protocol):
    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Tensors are [batch, heads, tokens, head size]."""


def supports_unpadded(model_class: Any, config: Any) -> bool:
    """Whether tokens meet only in plain causal attention. Convolutions or recurrence would leak between sequences."""
    layer_types = set(getattr(config, "layer_types", None) or [])
    return bool(
        takes_any_attention(model_class)
        and layer_types <= {"full_attention", "sliding_attention"}
        and not getattr(config, "attn_logit_softcapping", None)
    )


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    """Attend within one sequence, of which the queries are the last tokens."""
    queries, keys = query.shape[2], key.shape[2]
    grouped = query.shape[1] != key.shape[1]
    if queries == keys and (window is None or keys <= window):
        return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=grouped)
    if grouped:  # CUDA's kernel for masks takes no grouped heads
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    widest = keys if window is None else min(keys, window + QUERY_CHUNK)
    masks = _mask(QUERY_CHUNK, math.ceil(widest / QUERY_CHUNK) * QUERY_CHUNK, window, query.dtype, query.device)
    outputs = []
    end = keys - queries
    for chunk in query.split(QUERY_CHUNK, dim=2):
        start, end = end, end + chunk.shape[2]
        first = 0 if window is None else max(0, start - window + 1)
        mask = masks[start - end :, first - end :]
        if mask.is_cuda:  # its kernel wants rows that start on an aligned address
            mask = mask.clone()
        seen = slice(first, end)
        outputs.append(scaled_dot_product_attention(chunk, key[:, :, seen], value[:, :, seen], mask, scale=scale))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)


@lru_cache(maxsize=8)
def _mask(queries: int, keys: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The bottom right corner of this is the mask of any smaller chunk, so all chunks and layers share one tensor."""
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries)
    if window is not None:
        visible.triu_(keys - queries - window + 1)
    return torch.full((queries, keys), float("-inf"), dtype=dtype, device=device).masked_fill_(visible, 0)


@dataclass(frozen=True)
class Segment:
    """A sequence's own tokens. Its first `shared` tokens are left out: they are those of segment `leader`."""

    length: int
    leader: int = 0
    shared: int = 0


@dataclass(frozen=True)
class Segments:
    """The layout of a training or scoring pass."""

    segments: list[Segment]

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        lengths = [segment.length for segment in self.segments]
        queries, keys, values = (part.split(lengths, dim=2) for part in (query, key, value))

        def with_prefix(parts: tuple[Tensor, ...], index: int) -> Tensor:
            segment = self.segments[index]
            if not segment.shared:
                return parts[index]
            return torch.cat([parts[segment.leader][:, :, : segment.shared], parts[index]], dim=2)

        outputs = [
            causal_attention(own, with_prefix(keys, index), with_prefix(values, index), scale, window).transpose(1, 2)
            for index, own in enumerate(queries)
        ]
        return torch.cat(outputs, dim=1).transpose(1, 2)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    output = layout.attend(id(module), query, key, value, scaling, sliding_window)
    return output.transpose(1, 2).contiguous(), None


# cuDNN's attention builds, and keeps, a plan for every shape. Without padding, nearly every pass has a new one.
torch.backends.cuda.enable_cudnn_sdp(False)
AttentionInterface.register(UNPADDED, _attention)
