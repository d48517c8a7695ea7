"""Arguments that several commands share."""

from typing import Annotated

import typer

RecipeArgument = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a shipped recipe.", show_default=False)
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[a.b=value ...]", help="Keys to set. They beat the file.", show_default=False),
]
# The `deepspeed` launcher passes this to every rank. It also sets LOCAL_RANK, which is what is read.
LocalRank = Annotated[int | None, typer.Option("--local_rank", "--local-rank", hidden=True)]
