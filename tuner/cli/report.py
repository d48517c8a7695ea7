"""`tuner report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders. Several are compared.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: report.html in the first run's folder."),
    ] = None,
) -> None:
    """Write one HTML page of curves, samples and warnings, for finished or unfinished runs."""
    from tuner.tools.report import write_report

    print(write_report(runs, output))
