"""Find a missing package that a reward function imports only when it is called.

The function's source is read, since a call might cost money or have effects. Only what every call runs counts, so a
package that it can do without is never demanded.
"""

import ast
import importlib.util
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

_MAY_NOT_RUN = (
    *(ast.If, ast.IfExp, ast.BoolOp, ast.Match, ast.While, ast.Try, ast.TryStar, ast.With, ast.AsyncWith),
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef),
)
_IMPORT_ERROR = re.compile(r"raise (ImportError|ModuleNotFoundError)\b")


def require_imports(call: Callable[..., Any], callers: tuple[Any, ...] = ()) -> None:
    """Raise the ImportError that a call would, in the function itself or in one that it calls by name."""
    function = inspect.unwrap(call if inspect.isroutine(call) else type(call).__call__)
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):  # it has no source of its own
        return
    if function in callers or not isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
        return
    own = {*function.__code__.co_varnames, *function.__code__.co_cellvars, *function.__code__.co_freevars}
    names = {name: value for name, value in function.__globals__.items() if name not in own}
    for node in _always_run(definition.body):
        match node:
            case ast.Import(aliases):
                for alias in aliases:
                    _require(alias.name)
            case ast.ImportFrom(str(module), level=0):
                _require(module)
            case ast.If(body=[ast.Raise() as raised], orelse=[]) if _IMPORT_ERROR.match(ast.unparse(raised)):
                if own.isdisjoint(part.id for part in ast.walk(node) if isinstance(part, ast.Name)):
                    exec(ast.unparse(node), names)  # a guard such as TRL's `if not is_math_verify_available()`
            case ast.Call(ast.Name(name)) if inspect.isfunction(names.get(name)):
                require_imports(names[name], (*callers, function))


def _require(module: str) -> None:
    package = module.partition(".")[0]
    if package not in sys.modules and not importlib.util.find_spec(package):
        raise ImportError(f"No module named {package!r}")


def _always_run(nodes: list[Any]) -> Iterator[ast.AST]:
    """Yield nodes and their parts, up to the first that may leave, or may be there to set a package up."""
    for node in nodes:
        yield node
        parts = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Try) and all(isinstance(handler.body[-1], ast.Raise) for handler in node.handlers):
            yield from _always_run(node.body)
        elif not isinstance(node, _MAY_NOT_RUN) and not any(getattr(part, "ifs", None) for part in parts):
            yield from _always_run(parts)
        if any(map(_ends_certainty, ast.walk(node))):
            return


def _ends_certainty(node: ast.AST) -> bool:
    match node:
        case ast.Return() | ast.Break() | ast.Continue() | ast.Global() | ast.Expr(ast.Call()):
            return True
        case ast.Attribute(ast.Name("sys"), "path"):
            return True
    return False
