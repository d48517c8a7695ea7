"""Users' reward functions, called as TRL calls them."""

import asyncio
import copy
import importlib
import importlib.util
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from tuner.data.examples import Example
from tuner.errors import InputError, RunError
from tuner.recipe.schema import RewardFunction


@dataclass(frozen=True)
class Completion:
    example: Example
    ids: list[int]
    text: str


@dataclass(frozen=True)
class Function:
    name: str
    weight: float
    call: Callable[..., Any]

    def __call__(self, completions: list[Completion], step: int, logged: dict[str, float]) -> list[float | None]:
        """None means that the function does not apply to a row. What it passes to `log_metric` lands in `logged`."""
        try:
            values = self._invoke(completions, step, logged)
        except Exception as error:
            culprit = next((one for one in completions if self._raises(one, step)), None)
            row = f" on the row at {culprit.example.origin}" if culprit else ""
            raise RunError(f"The reward function {self.name} raised {error!r}{row}.") from error
        if not hasattr(values, "__len__") or len(values) != len(completions):
            got = f"{len(values)} values" if hasattr(values, "__len__") else repr(values)
            raise RunError(
                f"The reward function {self.name} returned {got} for {len(completions)} completions, "
                f"from the row at {completions[0].example.origin} on. It must return one number for each."
            )
        return [self._number(value, completion) for value, completion in zip(values, completions, strict=True)]

    def missing_columns(self, example: Example) -> list[str]:
        """The arguments that it insists on and that a row lacks."""
        given = _arguments([Completion(example, [], "")], 0, {})
        named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        parameters = inspect.signature(self.call).parameters.values()
        return [p.name for p in parameters if p.kind in named and p.default is p.empty and p.name not in given]

    def _invoke(self, completions: list[Completion], step: int, logged: dict[str, float]) -> Any:
        arguments = _arguments(completions, step, logged)
        parameters = inspect.signature(self.call).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        result = self.call(**arguments)
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    def _raises(self, completion: Completion, step: int) -> bool:
        try:
            self._invoke([completion], step, {})
        except Exception:
            return True
        return False

    def _number(self, value: Any, completion: Completion) -> float | None:
        try:
            if value is None or math.isfinite(value):
                return value if value is None else float(value)
        except (TypeError, ValueError):
            pass
        origin = completion.example.origin
        raise RunError(
            f"The reward function {self.name} returned {value!r} for the row at {origin}, not a finite number."
        )


def load_functions(specs: list[RewardFunction]) -> list[Function]:
    functions: list[Function] = []
    for spec in specs:
        source, _, name = spec.name.rpartition(":")
        try:
            call: Any = reduce(getattr, name.split("."), _import(source))
        except Exception as error:
            raise InputError(f"reward.functions: cannot load {spec.name}: {error!r}") from None
        if not callable(call):
            raise InputError(f"reward.functions: {spec.name} is not a function.")
        if any(function.name == name for function in functions):
            raise InputError(f"reward.functions: two are named {name}, and each is logged by its name. Rename one.")
        functions.append(Function(name, spec.weight, call))
    return functions


def _import(source: str) -> ModuleType:
    if not source.endswith(".py"):
        sys.path += [] if str(Path.cwd()) in sys.path else [str(Path.cwd())]
        return importlib.import_module(source)
    path = Path(source).resolve()
    sys.path += [] if str(path.parent) in sys.path else [str(path.parent)]  # for the files beside it
    spec = importlib.util.spec_from_file_location(f"tuner_rewards_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _arguments(completions: list[Completion], step: int, logged: dict[str, float]) -> dict[str, Any]:
    examples = [copy.deepcopy((one.example.prompt, one.example.columns)) for one in completions]
    names = dict.fromkeys(name for _, columns in examples for name in columns)
    return {name: [columns.get(name) for _, columns in examples] for name in names} | {
        "prompts": [prompt for prompt, _ in examples],
        "completions": [
            one.text if isinstance(one.example.prompt, str) else [{"role": "assistant", "content": one.text}]
            for one in completions
        ],
        "completion_ids": [list(one.ids) for one in completions],
        "trainer_state": SimpleNamespace(global_step=max(step - 1, 0)),
        "log_metric": lambda name, value: logged.update({name: float(value)}),
        "log_extra": lambda column, values: None,
    }
