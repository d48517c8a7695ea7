"""`tuner data`."""

import json
from typing import Annotated

import typer

from tuner.cli.options import Overrides, RecipeArgument
from tuner.console import printable
from tuner.errors import InputError


def data(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    show: Annotated[int, typer.Option(metavar="N", min=0, help="How many rows to show.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    only: Annotated[str | None, typer.Option(metavar="STAGE", help="Show one stage of several.")] = None,
) -> None:
    """Show rows as the model will see them, their lengths, and what is dropped. Loads no weights."""
    from tuner.data.prepare import refusals
    from tuner.data.preview import Preview
    from tuner.recipe.loading import load

    pipeline = load(recipe, overrides or ())
    if only is not None and only not in pipeline.stages:
        raise InputError(f"--only: there is no stage `{only}`. The stages are {', '.join(pipeline.stages)}.")
    previews = {name: Preview.of(pipeline, name) for name in ([only] if only else pipeline.stages)}
    several = pipeline.multi and not only

    if as_json:
        stages = {name: preview.as_data(show) for name, preview in previews.items()}
        print(json.dumps({"stages": stages} if several else stages.popitem()[1], indent=2))
    else:
        for name, preview in previews.items():
            lines = [f"=== Stage {name} ===", "", *preview.as_lines(show), ""] if several else preview.as_lines(show)
            print(printable("\n".join(lines)))

    problems = [
        problem + f" (stage {name})" * several
        for name, preview in previews.items()
        for problem in refusals(preview.prepared.report)
    ]
    if problems:
        raise InputError(*problems)
