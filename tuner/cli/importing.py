"""`tuner import`."""

from pathlib import Path
from typing import Annotated

import typer

from tuner import console
from tuner.cli.options import Overrides
from tuner.cli.output import OutputFile, Overwrite, emit


def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The config, or a script that holds the command line.")],
    overrides: Overrides = None,
    output: OutputFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn another tool's config into a recipe.

    It reads a LLaMA-Factory YAML or command line, a DeepSpeed-Chat step 3 command line, an accelerate YAML or a
    DeepSpeed JSON. The recipe's opening comment lists each key that was left out, and why.
    """
    from tuner.recipe.importers import import_config

    imported = import_config(file, overrides or [])
    emit(imported.text(), output, overwrite)
    for heading, lines in imported.remarks().items():
        console.say(f"{heading}:", style="bold")
        for line in lines:
            console.say(f"  {line}")
