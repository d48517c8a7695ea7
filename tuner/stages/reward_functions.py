"""Users' reward functions, called as TRL calls them."""

import asyncio
import copy
import inspect
import math
import sys
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Set, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from tuner import user_code
from tuner.data.examples import Example
from tuner.data.rows import Message, turn
from tuner.errors import InputError, StepError, Stopped
from tuner.recipe.schema import RewardFunction

Scores = list[float | None]  # None: the function does not apply to that row

_LARGEST = 3.4e38  # in fp32


@dataclass(frozen=True)
class Completion:
    example: Example
    ids: list[int]
    text: str
    messages: list[Message] | None = None  # the response in its parts, with any tool turns; by default, the text


@dataclass
class _Reading:
    """The row that a function has got to, so that its error can be placed without calling it again."""

    row: int | None = None


class _Column(list[Any]):
    def __init__(self, values: Any = (), reading: _Reading | None = None) -> None:
        super().__init__(values)
        self._reading = reading or _Reading()

    def __iter__(self) -> Iterator[Any]:
        for self._reading.row, value in enumerate(super().__iter__()):
            yield value
        self._reading.row = None

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


@dataclass(frozen=True)
class Function:
    name: str
    weight: float
    call: Callable[..., Any]
    input: str | None = None

    def __call__(self, completions: list[Completion], step: int, logged: dict[str, float]) -> Scores:
        """What it passes to `log_metric` lands in `logged`."""
        scores = self.start(completions, step, logged)
        return scores if isinstance(scores, list) else asyncio.run(scores)

    def start(
        self, completions: list[Completion], step: int, logged: dict[str, float]
    ) -> Scores | Coroutine[None, None, Scores]:
        """Return the scores or, for an async function, what gives them when awaited."""
        reading = _Reading()
        arguments = _arguments(completions, step, logged, self.input, reading)
        parameters = inspect.signature(self.call).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}

        async def finish(pending: Awaitable[Any]) -> Scores:
            with self._blamed(completions, reading):
                answer = await pending
            return self._scores(answer, completions)

        with self._blamed(completions, reading):
            answer = self.call(**arguments)
        return finish(answer) if inspect.isawaitable(answer) else self._scores(answer, completions)

    def missing_columns(self, example: Example) -> list[str]:
        """The arguments that it insists on and that a row lacks."""
        given = _arguments([Completion(example, [], "")], 0, {}, self.input, _Reading())
        named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        parameters = inspect.signature(self.call).parameters.values()
        return [p.name for p in parameters if p.kind in named and p.default is p.empty and p.name not in given]

    @contextmanager
    def _blamed(self, completions: list[Completion], reading: _Reading) -> Iterator[None]:
        try:
            yield
        except (Stopped, GeneratorExit):
            raise
        except BaseException as error:  # sys.exit() too
            traceback.print_exc(file=sys.stdout)  # into the rank's log
            row = "" if reading.row is None else f" on the row at {completions[reading.row].example.origin}"
            raise StepError(f"The reward function {self.name} raised {error!r}{row}.") from error

    def _scores(self, answer: Any, completions: list[Completion]) -> Scores:
        values = None
        if isinstance(answer, Sized) and not isinstance(answer, str | bytes | Mapping | Set):
            with suppress(TypeError):  # an array of no dimensions
                values = list(answer)  # type: ignore[call-overload]
        if values is None or len(values) != len(completions):
            got = f"{answer!r:.80}" if values is None else f"{len(values)} values"
            raise StepError(
                f"The reward function {self.name} returned {got} for {len(completions)} completions, "
                f"from the row at {completions[0].example.origin} on. It must return a list with one number for each."
            )
        return [self._number(value, completion) for value, completion in zip(values, completions, strict=True)]

    def _number(self, value: Any, completion: Completion) -> float | None:
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            if value is None or math.fabs(value) <= _LARGEST:
                return value if value is None else float(value)
        origin = completion.example.origin
        raise StepError(
            f"The reward function {self.name} returned {value!r:.80} for the row at {origin}, not a finite number."
        )


def load_functions(specs: list[RewardFunction]) -> list[Function]:
    functions: list[Function] = []
    for spec in specs:
        name, call = spec.short_name, user_code.load(spec.name, "reward.functions")
        if not callable(call):
            raise InputError(f"reward.functions: {spec.name} is not a function.")
        if any(function.name == name for function in functions):
            raise InputError(f"reward.functions: two are named {name}, and each is logged by its name. Rename one.")
        functions.append(Function(name, spec.weight, call, spec.input))
    return functions


def _arguments(
    completions: list[Completion], step: int, logged: dict[str, float], form: str | None, reading: _Reading
) -> dict[str, Any]:
    examples = [copy.deepcopy((one.example.prompt, one.example.columns)) for one in completions]
    prompts = [_as_form(prompt, form) for prompt, _ in examples]
    names = dict.fromkeys(name for _, columns in examples for name in columns)
    lists = {name: [columns.get(name) for _, columns in examples] for name in names} | {
        "prompts": prompts,
        "completions": [
            one.text if isinstance(prompt, str) else copy.deepcopy(one.messages or [turn("assistant", one.text)])
            for one, prompt in zip(completions, prompts, strict=True)
        ],
        "completion_ids": [list(one.ids) for one in completions],
    }
    return {name: _Column(values, reading) for name, values in lists.items()} | {
        "trainer_state": SimpleNamespace(global_step=max(step - 1, 0)),
        "log_metric": lambda name, value: logged.update({str(name): float(value)}),
        "log_extra": lambda column, values: None,
    }


def _as_form(prompt: str | list[dict[str, Any]], form: str | None) -> str | list[dict[str, Any]]:
    if isinstance(prompt, str):
        return [turn("user", prompt)] if form == "messages" else prompt
    if form == "text":
        return "\n\n".join(message["content"] for message in prompt if message["role"] != "system")
    return prompt
