"""Reading a run's JSONL files, which may be in the middle of a write or have been cut short by a crash."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tuner.errors import InputError

Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    """Return the file's objects, or none if there is no file. Only a cut last line is forgiven."""
    return list(iter_rows(path))


def iter_rows(path: Path) -> Iterator[Row]:
    """As `read_rows`, for a file that may be too large to hold."""
    try:
        # As bytes, since a cut can fall within a character.
        file = path.open("rb")
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    with file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line.decode())
            except ValueError:
                if not line.endswith(b"\n"):
                    return
                row = None
            if not isinstance(row, dict):
                raise InputError(f"{path}:{number}: not a JSON object. Mend or delete that line.")
            yield row
