"""Rewards for GSM8K, whose solutions end with a line such as "#### 1,250"."""

import re
from decimal import Decimal
from typing import Any

Completion = str | list[dict[str, Any]]  # messages when the prompt is a conversation

FINAL_ANSWER = re.compile(r"####\s*\$?(-?\d[\d,]*(?:\.\d+)?)")


def exact_answer(completions: list[Completion], answer: list[str], **_: Any) -> list[float]:
    """Give 1 where the final number is the one in the row's `answer` column, else 0."""
    return [
        float((number := final_number(completion)) is not None and number == final_number(solution))
        for completion, solution in zip(completions, answer, strict=True)
    ]


def answer_format(completions: list[Completion], **_: Any) -> list[float]:
    """Give 1 for any final number, right or wrong, so that a group of wrong answers still teaches something."""
    return [float(final_number(completion) is not None) for completion in completions]


def final_number(completion: Completion) -> Decimal | None:
    """Read only the last marked number: listing several guesses must not pay."""
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    numbers = FINAL_ANSWER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None
