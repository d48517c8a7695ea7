"""Run a user's tools and environments on rank 0, each episode's beside the others' and beside the sampling.

Async functions share one event loop, and each plain call gets a thread, which is left behind if it never returns.
"""

import asyncio
import copy
import inspect
import math
import pickle
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, SupportsFloat, TypeVar

from tuner import user_code
from tuner.data.examples import Example
from tuner.data.rows import Message, turn
from tuner.data.tools import functions_of, methods_of
from tuner.errors import StepError
from tuner.recipe.schema import Rollout

T = TypeVar("T")
Replies = tuple[list[Message], int]  # the tool messages, and how many of them are errors


@dataclass(frozen=True)
class Snapshot:
    """An environment as reward functions get it, in their own process: with the attributes that can be pickled."""

    factory: str
    kind: tuple[str, str]  # its class's module and name
    state: bytes

    @classmethod
    def of(cls, factory: str, environment: Any) -> "Snapshot":
        state = {}
        for name, value in getattr(environment, "__dict__", {}).items():
            with suppress(Exception):
                state[name] = pickle.dumps(value)
        return cls(factory, (type(environment).__module__, type(environment).__qualname__), pickle.dumps(state))

    def revived(self) -> Any:
        factory = user_code.load(self.factory, "rollout.environment")
        kind = factory if isinstance(factory, type) else user_code.load(":".join(self.kind), "rollout.environment")
        environment = object.__new__(kind)
        vars(environment).update({name: pickle.loads(value) for name, value in pickle.loads(self.state).items()})
        return environment


class Toolbox:
    """Episodes are known by their numbers. An environment is made once, and reset for episode after episode."""

    def __init__(self, settings: Rollout) -> None:
        self._settings, self._functions = settings, functions_of(settings)
        self._in_use: dict[int, Any] = {}
        self._idle: list[Any] = []
        self._hanging: set[int] = set()  # episodes with a call that is still running
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def reset(self, number: int, row: Example) -> str:
        """Return what the environment adds to the prompt."""
        assert self._settings.environment
        make = user_code.load(self._settings.environment, "rollout.environment")
        environment = self._in_use[number] = (
            self._idle.pop() if self._idle else await self._must(row, "making it", make)
        )
        given = copy.deepcopy(row.columns | {"prompt": row.prompt})
        added = await self._must(row, "reset", partial(environment.reset, **given))
        if not isinstance(added, str | None):
            raise self._failure(row, f"reset returned a {type(added).__name__}, and not text or None")
        return added or ""

    async def answer(self, number: int, calls: list[dict[str, Any]] | str) -> Replies:
        """A turn's calls run in their order, since one may build on another. Text says why they cannot be read."""
        if isinstance(calls, str):
            return [turn("tool", _error_text(calls)) | {"name": "unknown"}], 1
        tools = self._functions | (methods_of(self._in_use[number]) if number in self._in_use else {})
        messages, errors = [], 0
        for call in calls:
            name = call["function"]["name"]
            try:
                if name not in tools:
                    raise LookupError(f"Tool {name} not found.")
                content = str(await self._timed(partial(tools[name], **call["function"]["arguments"])))
            except Exception as error:
                content, errors = _error_text(error), errors + 1
                self._hanging.update([number] * isinstance(error, _TooSlow))
            messages.append(turn("tool", content.encode(errors="replace").decode()) | {"name": name})
        return messages, errors

    async def finish(self, number: int, row: Example) -> tuple[float | None, Snapshot]:
        """Return the environment's own reward, if it gives one, and its last state."""
        environment, reward = self._in_use.pop(number), None
        if hasattr(environment, "get_reward"):
            reward = await self._must(row, "get_reward", environment.get_reward)
            if reward is not None and not (isinstance(reward, SupportsFloat) and math.isfinite(reward)):
                raise self._failure(row, f"get_reward returned {reward!r:.80}, and not a finite number")
        snapshot = Snapshot.of(str(self._settings.environment), environment)
        if number not in self._hanging:
            self._idle.append(environment)
        self._hanging.discard(number)
        return None if reward is None else float(reward), snapshot

    async def _must(self, row: Example, what: str, function: Callable[[], Any]) -> Any:
        try:
            return await self._timed(function)
        except Exception as error:
            raise self._failure(row, f"{what} failed with {type(error).__name__.lstrip('_')}: {error}") from error

    def _failure(self, row: Example, what: str) -> StepError:
        return StepError(f"rollout.environment, on the row at {row.origin}: {what}.")

    async def _timed(self, function: Callable[[], Any]) -> Any:
        work = asyncio.ensure_future(_outcome(function))
        await asyncio.wait([work], timeout=self._settings.tool_timeout)
        if work.cancel():
            raise _TooSlow(f"No answer came within {self._settings.tool_timeout:g} s.")
        return work.result()


class _TooSlow(Exception):
    pass


def _error_text(error: object) -> str:
    """As TRL words it, which is what models have been trained to read."""
    return str({"error": str(error)})


async def _outcome(function: Callable[[], Any]) -> Any:
    future: Future[Any] = Future()

    def run() -> None:
        future.set_running_or_notify_cancel()
        try:
            future.set_result(function())
        except BaseException as error:  # neither sys.exit() nor StopIteration may reach the event loop
            is_plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
            future.set_exception(error if is_plain else RuntimeError(repr(error)))

    threading.Thread(target=run, daemon=True).start()
    answer = await asyncio.wrap_future(future)
    try:
        return await answer if inspect.isawaitable(answer) else answer
    except SystemExit as error:
        raise RuntimeError(repr(error)) from error
