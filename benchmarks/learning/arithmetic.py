"""Write the rows of the `calculator` recipe into recipes/data."""

import json
import random
from pathlib import Path

from transformers.utils.chat_template_utils import get_json_schema

from tuner import user_code

RECIPES = Path(__file__).parents[2] / "recipes"
calculator = user_code.load(f"{RECIPES}/tools/calculator.py:calculator", "tool")


def problems(count):
    """No two are alike."""
    draw, found = random.Random(0), {}
    while len(found) < count:
        sign = draw.choice("+-*")
        left, right = draw.randint(1000, 9999), draw.randint(11, 99) if sign == "*" else draw.randint(100, 999)
        found[f"{left}{sign}{right}"] = f"What is {left} {sign} {right}?"
    return list(found.items())


def demonstration(expression, question, calls):
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    result = str(calculator(expression))
    using = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": result}]
    turns = [
        {"role": "user", "content": question},
        *using * calls,
        {"role": "assistant", "content": f"It is {result}."},
    ]
    return {"messages": turns, "tools": [get_json_schema(calculator)]}


if __name__ == "__main__":
    every = problems(120 + 400)
    files = {
        "answers": [demonstration(*one, calls=not number % 3) for number, one in enumerate(every[:120])],
        "questions": [{"prompt": question, "answer": calculator(expression)} for expression, question in every[120:]],
    }
    for name, rows in files.items():
        (RECIPES / "data" / f"arithmetic_{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
