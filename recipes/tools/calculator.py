"""A tool for the model, and a reward for the number that it ends with."""

import ast
import operator
import re

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculator(expression: str):
    """Do arithmetic.

    Args:
        expression: Such as 2*3.
    """
    return _value(ast.parse(expression.strip(), mode="eval").body)


def _value(node):
    """The model's text is never run as code."""
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError("Use numbers, brackets and + - * / alone.")


def exact_number(completions, answer, **_):
    """1 if the model has the last word, and its last number is the answer."""
    said = [turns[-1]["content"] * (turns[-1]["role"] == "assistant") for turns in completions]
    return [float(re.findall(r"-?\d+", text)[-1:] == [str(own)]) for text, own in zip(said, answer, strict=True)]
