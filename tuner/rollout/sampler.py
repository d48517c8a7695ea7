"""Sample responses. Each has a random stream of its own, so batching and rank count cannot change a token.

The model's generation config plays no part.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tuner.data.chat import Chat
from tuner.distributed import world
from tuner.recipe.schema import Rollout
from tuner.rollout.decoders import Decoder
from tuner.rollout.noise import noise_for
from tuner.seeds import derive


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seed: int
    vocabulary: int | None = None  # draw only ids below this; equal for all requests of a batch
    temperature: float | None = None  # in place of the settings'; likewise
    max_tokens: int | None = None  # in place of `max_new_tokens`, and no more than that


def requests_for(
    prompts: Sequence[list[int]],
    seed: int,
    vocabulary: int | None,
    step: int = 0,
    per_prompt: int = 1,
    temperature: float | None = None,
    first: int = 0,
) -> list[Request]:
    """Each response has a random stream of its own. Step 0 has those of an evaluation."""
    return [
        Request(prompt, derive(seed, step, row, member), vocabulary, temperature)
        for row, prompt in enumerate(prompts, first)
        for member in range(per_prompt)
    ]


@dataclass
class Response:
    """`ids` end with the stop token, if one came. `log_probs` are before any filter."""

    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    stopped: bool = False


def stream(decoder: Decoder, requests: list[Request], settings: Rollout, chat: Chat) -> Iterator[list[Response]]:
    """Yield the same list of responses after each token. Finished rows leave the batch."""
    responses = [Response() for _ in requests]
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(tuple(request.prompt) for request in requests))}
    logits = decoder.prefill([list(prompt) for prompt in distinct])
    if len(distinct) < len(requests):
        rows = [distinct[tuple(request.prompt)] for request in requests]
        decoder.keep(rows)
        logits = logits[world.tensor(rows)]
    chooser, active = _Chooser(requests, settings, chat, logits.shape[1]), responses
    limits = [request.max_tokens or settings.max_new_tokens for request in requests]
    for length in range(max(limits)):
        tokens, log_probs = chooser.choose(logits, may_stop=length >= settings.min_new_tokens)
        drawn = torch.stack([tokens.double(), log_probs.double()], dim=1).tolist()  # the one wait for the device
        for response, (token, log_prob) in zip(active, drawn, strict=True):
            response.ids.append(int(token))
            response.log_probs.append(log_prob)
            response.stopped = length + 1 >= settings.min_new_tokens and stops(response.ids, settings.stop, chat)
        yield responses
        rows = _compacted([not one.stopped and length + 1 < limit for one, limit in zip(active, limits, strict=True)])
        if not rows:
            return
        if len(rows) < len(active):
            decoder.keep(rows)
            chooser.keep(rows)
            limits = [limits[row] for row in rows]
            active, tokens = [active[row] for row in rows], tokens[world.tensor(rows)]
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


class _Chooser:
    """From logits to tokens, for all rows at once and without leaving the device."""

    def __init__(self, requests: list[Request], settings: Rollout, chat: Chat, vocabulary: int) -> None:
        self._settings, self._limit = settings, requests[0].vocabulary
        self._temperature = requests[0].temperature or settings.temperature
        self._noise = noise_for([request.seed for request in requests])
        self._stop_ids = world.tensor(chat.stop_ids)
        self._seen: Tensor | None = None  # [rows, vocabulary]
        if settings.repetition_penalty != 1:
            self._seen = torch.zeros(len(requests), vocabulary, dtype=torch.bool, device=world.device())
            for row, request in zip(self._seen, requests, strict=True):
                row.index_fill_(0, world.tensor(request.prompt), True)

    def choose(self, logits: Tensor, may_stop: bool) -> tuple[Tensor, Tensor]:
        """From logits [rows, vocabulary], return a token and its log-prob: each [rows]."""
        settings = self._settings
        choices = scaled = logits / self._temperature
        if self._seen is not None:
            choices = penalise_repeats(logits, self._seen, settings.repetition_penalty) / self._temperature
        choices = choices[:, : self._limit]
        if not may_stop:
            choices = choices.index_fill(-1, self._stop_ids, float("-inf"))
        tokens = draw(restrict(choices, settings.top_k, settings.top_p), self._noise.draw(choices.shape[1]))
        if self._seen is not None:
            self._seen.scatter_(1, tokens[:, None], True)
        # Not log_softmax: over a large vocabulary its sum is biased by 1e-5, which shows as KL.
        return tokens, scaled.gather(-1, tokens[:, None]).flatten() - scaled.logsumexp(dim=-1)

    def keep(self, rows: list[int]) -> None:
        self._noise.keep(rows)
        if self._seen is not None:
            self._seen = self._seen[world.tensor(rows)]


def draw(logits: Tensor, noise: Tensor) -> Tensor:
    """Gumbel-max, which uses up the uniform `noise`. Unlike inverting the cumulative sum, rounding rarely flips it."""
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


def penalise_repeats(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    return torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)


def stops(ids: list[int], strings: list[str], chat: Chat) -> bool:
    """Whether the last token is a stop token, or completes a stop string."""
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
