"""Where a command's result goes: stdout, or a file that is not overwritten unasked."""

from pathlib import Path
from typing import Annotated

import typer

from tuner import console
from tuner.errors import InputError

OutputFile = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write this file in place of printing.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the file if it holds something else.")]


def emit(text: str, file: Path | None, overwrite: bool) -> None:
    if file is None:
        print(text, end="")
        return
    content = text.encode(errors="backslashreplace")
    try:
        if not overwrite and file.is_file() and file.read_bytes() not in (b"", content):
            raise InputError(f"{file}: exists and holds something else. Add --overwrite to replace it.")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    except OSError as error:
        raise InputError(f"{file}: cannot be written: {error.strerror}") from None
    console.say(f"Wrote {file}")
