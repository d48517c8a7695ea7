"""One HTML page, with nothing to fetch, about one run or several."""

from collections.abc import Sequence
from pathlib import Path

from tuner.errors import InputError
from tuner.tools.report.page import MARK, render
from tuner.tools.report.reading import read_runs


def write_report(folders: Sequence[Path], output: Path | None = None) -> Path:
    """Write the page, by default to report.html in the first folder, and return its path."""
    runs = read_runs(folders)
    output = output or folders[0] / "report.html"
    try:
        _refuse_to_overwrite(output)
        # Decoded text can hold half of a surrogate pair, which has no UTF-8.
        page = render(runs).encode(errors="backslashreplace")
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(page)
    except OSError as error:
        raise InputError(f"{output}: cannot be written: {error.strerror}. Name another file with -o.") from error
    return output


def _refuse_to_overwrite(output: Path) -> None:
    if output.is_dir():
        raise InputError(f"{output} is a folder. Name a file, as in -o {output / 'report.html'}")
    if output.is_file():
        with output.open("rb") as file:
            start = file.read(512)
        if start and MARK.encode() not in start:
            raise InputError(f"{output} exists and is not a report of tuner's. Name another file with -o.")
