"""Decode with CUDA graphs. A token's pass is thousands of small kernels, which Python launches slower than they run."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from tuner.distributed import world
from tuner.rollout.decoders import Forward, UnpaddedDecoder, attend_to_cache

STRETCH = 256  # tokens per recording; a pass reads the cache up to the stretch's end

Run = Callable[[], Tensor]


def is_available() -> bool:
    return world.on_gpu()


class ReplayingDecoder(UnpaddedDecoder):
    """Within a stretch, every pass has the same shapes and addresses. A row that finishes in it runs on unread."""

    def __init__(self, forward: Forward, max_new_tokens: int) -> None:
        super().__init__(forward, max_new_tokens)
        self._replay: Run | None = None
        self._stretch_end = 0

    def keep(self, rows: list[int]) -> None:
        if len(rows) > len(self._starts):  # the cache moves
            self._stretch_end = 0
        super().keep(rows)

    def advance(self, tokens: Tensor) -> Tensor:
        if self._column >= self._stretch_end:
            self._replay = None  # frees the last graph before the next is made
            self._fixed = _FixedPass(self._forward, self._cache, tokens, self._start_tensor, self._column)
            self._replay = record(self._fixed.run)
            self._stretch_end = self._column + (STRETCH if self._replay else self._room)
        if self._replay is None:
            return super().advance(tokens)
        self._fixed.load(tokens, self._start_tensor, self._column)
        self._column += 1
        return self._replay()[: len(tokens)].clone()


class _FixedPass:
    """All that changes from token to token is in tensors. Running it twice on one token does no harm."""

    def __init__(self, forward: Forward, cache: dict[int, Tensor], tokens: Tensor, starts: Tensor, column: int) -> None:
        self._forward, self._cache, self._first_column = forward, dict(cache), column
        self._tokens, self._starts, self._column = tokens.clone(), starts.clone(), tokens.new_full((1,), column)

    def load(self, tokens: Tensor, starts: Tensor, column: int) -> None:
        self._tokens[: len(tokens)], self._starts[: len(tokens)] = tokens, starts
        self._column.fill_(column)

    def run(self) -> Tensor:
        inputs = {"input_ids": self._tokens[:, None], "position_ids": self._column - self._starts}
        places = torch.arange(len(self._tokens), device=self._tokens.device)
        return self._forward(inputs | {"layout": self, "use_cache": False}, places)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        cache = self._cache[layer].index_copy_(3, self._column, torch.stack([key, value]))
        first = max(0, self._first_column + 1 - window) if window else 0
        keys, values = cache[:, :, :, first : self._first_column + STRETCH]
        columns = torch.arange(first, first + keys.shape[2], device=key.device)
        starts = self._starts.maximum(self._column + 1 - window) if window else self._starts
        visible = (columns >= starts) & (columns <= self._column)
        return attend_to_cache(query, keys, values, visible[:, None, None], scale)


def record(run: Run) -> Run | None:
    """Return a replay of `run`, or None if it waits for the host, as dynamic rope scaling and some routers do."""
    stream = _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # this also sets up the stream's workspaces, which a recording must not do
        waits = _waits_for_host(run)
    torch.cuda.current_stream().wait_stream(stream)
    if waits:
        return None
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # NCCL's watchdog goes on polling
        output = run()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@cache
def _side_stream() -> torch.cuda.Stream:
    """Just one, because cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream()


def _waits_for_host(run: Run) -> bool:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return False
