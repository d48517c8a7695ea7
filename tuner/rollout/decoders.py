"""Run a policy token by token, with a key-value cache."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import DynamicCache

from tuner.distributed import world
from tuner.models.attention import causal_attention

PREFILL_TOKENS = 1024  # per pass; on a GPU, eight times as many

Forward = Callable[[dict[str, Any], Tensor], Tensor]  # from a model's inputs and places, to the logits there


class Decoder(Protocol):
    def prefill(self, prompts: list[list[int]]) -> Tensor:
        """Read the prompts, and return the logits that follow each."""

    def keep(self, rows: list[int]) -> None:
        """Go on with these rows alone, in this order. A row may be named several times."""

    def advance(self, tokens: Tensor) -> Tensor:
        """Append one token to each row, and return the logits that follow."""


def _prefill_tokens() -> int:
    return PREFILL_TOKENS * (8 if world.on_gpu() else 1)


def _tensor(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.long, device=world.device())


class UnpaddedDecoder:
    """For models on tuner's attention. Prompts are read without padding, into a cache that is allocated once.

    In the cache all prompts end in the same column, so that each step writes one column.
    """

    def __init__(self, forward: Forward, max_new_tokens: int) -> None:
        self._forward, self._room = forward, max_new_tokens
        self._cache: dict[int, Tensor] = {}  # by layer: [keys and values, rows, heads, columns, head size]
        self._pieces: list[tuple[int, int, int]] = []  # while reading prompts: row, first token, end

    def prefill(self, prompts: list[list[int]]) -> Tensor:
        self._column = max(map(len, prompts))
        self._starts = [self._column - len(prompt) for prompt in prompts]
        logits = []
        for self._pieces in _passes([len(prompt) for prompt in prompts], _prefill_tokens()):
            ids: list[int] = []
            positions: list[int] = []
            places: list[int] = []
            for row, first, end in self._pieces:
                ids += prompts[row][first:end]
                positions += range(first, end)
                places += [len(ids) - 1] if end == len(prompts[row]) else []
            logits.append(self._run(_tensor([ids]), _tensor([positions]), _tensor(places)))
        self._pieces = []
        self._set_rows(self._starts)
        return torch.cat(logits)

    def keep(self, rows: list[int]) -> None:
        moved = [place for place, row in enumerate(rows) if place != row]
        index, targets, sources = _tensor(rows), _tensor(moved), _tensor([rows[place] for place in moved])
        for layer, cache in self._cache.items():
            if len(rows) > cache.shape[1]:
                self._cache[layer] = cache[:, index]
            else:
                if moved:
                    cache[:, targets] = cache[:, sources]
                self._cache[layer] = cache[:, : len(rows)]
        self._set_rows([self._starts[row] for row in rows])

    def advance(self, tokens: Tensor) -> Tensor:
        positions = self._column - self._start_tensor
        columns = torch.arange(min(self._starts), self._column + 1, device=tokens.device)
        self._visible = (columns >= self._start_tensor)[:, None, None] if len(set(self._starts)) > 1 else None
        logits = self._run(tokens[:, None], positions, torch.arange(len(tokens), device=tokens.device))
        self._column += 1
        return logits

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        if layer not in self._cache:
            shape = (2, len(self._starts), key.shape[1], self._column + self._room, key.shape[3])
            self._cache[layer] = key.new_zeros(shape)
        attend = self._attend_prompts if self._pieces else self._attend_next
        return attend(self._cache[layer], query, key, value, scale, window)

    def _attend_prompts(
        self, cache: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        outputs, offset = [], 0
        for row, first, end in self._pieces:
            own, start = slice(offset, offset := offset + end - first), self._starts[row]
            keys, values = cache[:, row : row + 1, :, start : start + end]
            keys[:, :, first:], values[:, :, first:] = key[:, :, own], value[:, :, own]
            outputs.append(causal_attention(query[:, :, own], keys, values, scale, window))
        return torch.cat(outputs, dim=2)

    def _attend_next(
        self, cache: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        end = self._column + 1
        first = max(min(self._starts), end - (window or end))
        keys, values = cache[:, :, :, first:end]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        mask = None if self._visible is None else self._visible[..., first - end :]
        return attend_to_cache(query, keys, values, mask, scale)

    def _set_rows(self, starts: list[int]) -> None:
        self._starts, self._start_tensor = starts, _tensor(starts)[:, None]

    def _run(self, ids: Tensor, positions: Tensor, places: Tensor) -> Tensor:
        return self._forward({"input_ids": ids, "position_ids": positions, "layout": self, "use_cache": False}, places)


def attend_to_cache(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """For one token per row. Heads that share keys go in as several queries, so that the cache is not copied out."""
    grouped = query.reshape(len(query), keys.shape[1], -1, query.shape[3])
    return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).reshape(query.shape)


def _passes(lengths: list[int], limit: int) -> list[list[tuple[int, int, int]]]:
    """Cut prompts into pieces, and gather those into passes of at most `limit` tokens."""
    passes: list[list[tuple[int, int, int]]] = []
    room = 0
    for row, length in enumerate(lengths):
        for first in range(0, length, limit):
            end = min(first + limit, length)
            if end - first > room:
                passes.append([])
                room = limit
            passes[-1].append((row, first, end))
            room -= end - first
    return passes


class PaddedDecoder:
    """For any model: left padding, and transformers' own cache."""

    def __init__(self, forward: Forward, config: Any) -> None:
        self._forward = forward
        self._cache = DynamicCache(config=config)

    def prefill(self, prompts: list[list[int]]) -> Tensor:
        width = max(map(len, prompts))
        ids = _tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = _tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        end = 0
        for chunk in ids.split(max(1, _prefill_tokens() // len(prompts)), dim=1):
            end += chunk.shape[1]
            self._mask = mask[:, :end]
            logits = self._run(chunk)
        return logits

    def keep(self, rows: list[int]) -> None:
        self._cache.reorder_cache(_tensor(rows))
        self._mask = self._mask[_tensor(rows)]

    def advance(self, tokens: Tensor) -> Tensor:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._run(tokens[:, None])

    def _run(self, ids: Tensor) -> Tensor:
        rows, width = ids.shape
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -width:]
        inputs = {"input_ids": ids, "attention_mask": self._mask, "position_ids": positions}
        last = torch.arange(1, rows + 1, device=ids.device) * width - 1
        return self._forward(inputs | {"cache": self._cache, "use_cache": True}, last)
