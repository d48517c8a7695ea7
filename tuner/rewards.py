"""Reward functions that a recipe can name, as in `tuner.rewards:math_answer`."""

import math
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

try:
    from math_verify import LatexExtractionConfig, parse, verify
except ImportError as error:
    raise ImportError(f'{error}. In the source folder of tuner, run: pip install ".[math]"') from None

_MARKED_UP = re.compile(r"\\boxed|(?<!\\)\\[(\[]|\$.+\$", re.DOTALL)


def math_answer(
    completions: list[Any], answer: list[Any], still_thinking: list[bool] | None = None, **_: Any
) -> list[float | None]:
    """1 for a final answer that equals the row's `answer`, else 0; None where the row has no answer to compare with."""
    references = [_reference(_written(one)) for one in answer]
    cut = still_thinking or [False] * len(completions)
    return [
        float(not is_cut and verify(reference, parse(_conclusion(completion)))) if reference else None
        for completion, reference, is_cut in zip(completions, references, cut, strict=True)
    ]


def _written(answer: Any) -> str:
    if isinstance(answer, float):  # LaTeX would take the e of 1e-07 for Euler's number
        return "" if math.isnan(answer) else f"{Decimal(str(answer)):f}"
    return "" if answer is None else str(answer)


@lru_cache(maxsize=64)  # a group's responses share it
def _reference(answer: str) -> list[Any]:
    final = answer.rpartition("####")[2].strip()
    return (
        parse(final if _MARKED_UP.search(final) else rf"\boxed{{{final}}}", [LatexExtractionConfig()]) if final else []
    )


def _conclusion(completion: str | list[dict[str, Any]]) -> str:
    """What the model said last, without its reasoning. A last line in GSM8K's form counts alone."""
    if not isinstance(completion, str):
        said = [message.get("content") or "" for message in completion if message["role"] == "assistant"]
        completion = said[-1] if said else ""
    text = completion.rpartition("</think>")[2].partition("<think>")[0].strip()
    _, mark, final = text.rpartition("\n")[2].rpartition("####")
    is_bare_latex = "\\" in final and not _MARKED_UP.search(final)
    return text if not mark else rf"\boxed{{{final}}}" if is_bare_latex else final
