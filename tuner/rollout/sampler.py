"""Sample responses. Each has a random stream of its own, so batching and rank count cannot change a token.

The model's generation config plays no part.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tuner.data.chat import Chat
from tuner.distributed import world
from tuner.recipe.schema import Rollout
from tuner.rollout.decoders import Decoder


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seed: int
    vocabulary: int | None = None  # draw only ids below this; equal for all requests of a batch


@dataclass
class Response:
    """`ids` end with the stop token, if one came. `log_probs` are at the temperature, and before any filter."""

    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    stopped: bool = False


def stream(decoder: Decoder, requests: list[Request], settings: Rollout, chat: Chat) -> Iterator[list[Response]]:
    """Yield the same list of responses after each token. Finished rows leave the batch."""
    responses = [Response() for _ in requests]
    generators = [torch.Generator(world.device()).manual_seed(request.seed) for request in requests]
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(tuple(request.prompt) for request in requests))}
    logits = decoder.prefill([list(prompt) for prompt in distinct])
    if len(distinct) < len(requests):
        rows = [distinct[tuple(request.prompt)] for request in requests]
        decoder.keep(rows)
        logits = logits[rows]
    active = list(range(len(requests)))
    stop_ids = torch.tensor(chat.stop_ids, device=logits.device)
    for length in range(settings.max_new_tokens):
        choices = scaled = logits / settings.temperature
        if settings.repetition_penalty != 1:
            seen = [requests[index].prompt + responses[index].ids for index in active]
            choices = penalise_repeats(logits, seen, settings.repetition_penalty) / settings.temperature
        if limit := requests[0].vocabulary:
            choices = choices[:, :limit]
        if length < settings.min_new_tokens:
            choices = choices.index_fill(-1, stop_ids, float("-inf"))
        tokens = draw(restrict(choices, settings.top_k, settings.top_p), [generators[index] for index in active])
        # Not log_softmax: over a large vocabulary its sum is biased by 1e-5, which shows as KL.
        chosen = (scaled.gather(-1, tokens[:, None]).flatten() - scaled.logsumexp(dim=-1)).tolist()
        for index, token, log_prob in zip(active, tokens.tolist(), chosen, strict=True):
            response = responses[index]
            response.ids.append(token)
            response.log_probs.append(log_prob)
            response.stopped = length + 1 >= settings.min_new_tokens and _stops(response.ids, settings.stop, chat)
        yield responses
        rows = _compacted([not responses[index].stopped for index in active])
        if not rows or length + 1 == settings.max_new_tokens:
            return
        if len(rows) < len(active):
            decoder.keep(rows)
            active, tokens = [active[row] for row in rows], tokens[rows]
        logits = decoder.advance(tokens)


def sample(
    decoder: Decoder, requests: list[Request], settings: Rollout, chat: Chat, give_up: Callable[[], bool]
) -> list[Response] | None:
    """Return the finished responses, or None if `give_up` said so on the way."""
    responses = None
    for responses in stream(decoder, requests, settings, chat):  # noqa: B007
        if give_up():
            return None
    return responses


def draw(logits: Tensor, generators: list[torch.Generator]) -> Tensor:
    """Gumbel-max. Unlike inverting the cumulative sum, it is rarely flipped by rounding."""
    noise = torch.empty_like(logits)
    for row, generator in zip(noise, generators, strict=True):
        row.uniform_(generator=generator)
    return (logits - noise.clamp_(min=1e-30).log_().neg_().log_()).argmax(dim=-1)


def restrict(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    """Keep the `top_k` likeliest tokens, and of those the fewest that add up to `top_p`."""
    if not top_k and top_p == 1:
        return logits
    best, tokens = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1]), dim=-1)
    if top_p < 1:
        probabilities = best.softmax(dim=-1)
        best = best.masked_fill(probabilities.cumsum(dim=-1) - probabilities >= top_p, float("-inf"))
    return torch.full_like(logits, float("-inf")).scatter_(-1, tokens, best)


def penalise_repeats(logits: Tensor, seen: list[list[int]], penalty: float) -> Tensor:
    repeated = torch.zeros_like(logits, dtype=torch.bool)
    for row, tokens in zip(repeated, seen, strict=True):
        row[tokens] = True
    return torch.where(repeated, torch.where(logits > 0, logits / penalty, logits * penalty), logits)


def _stops(ids: list[int], strings: list[str], chat: Chat) -> bool:
    if ids[-1] in chat.stop_ids:
        return True
    if not strings:
        return False
    tail = ids[-max(len(string.encode()) for string in strings) - 2 :]
    before, now = chat.spell(tail[:-1]), chat.spell(tail)
    return any(now.count(string) > before.count(string) for string in strings)


def _compacted(alive: list[bool]) -> list[int]:
    """The rows that go on, with the last ones moved into the gaps so that little of the cache is copied."""
    count = sum(alive)
    spare = [row for row in range(count, len(alive)) if alive[row]]
    return [row if alive[row] else spare.pop() for row in range(count)]
