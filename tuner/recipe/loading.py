"""From a recipe file and its overrides to checked stages."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tuner.errors import InputError
from tuner.recipe import keys, paths, shipped, stages
from tuner.recipe.keys import Key, Problem
from tuner.recipe.overrides import apply_overrides
from tuner.recipe.schema import Recipe
from tuner.recipe.validation import validate
from tuner.recipe.yaml_text import Document, read_yaml


@dataclass(frozen=True)
class Pipeline:
    """The stages of a recipe in order, each complete in itself."""

    path: Path
    output_dir: str
    stages: dict[str, Recipe]
    multi: bool
    places: Mapping[Key, str] = field(default_factory=dict, compare=False, repr=False)

    def dump(self) -> dict[str, Any]:
        """Return plain data that loads to this pipeline again. It holds only the keys that were written."""
        written = {name: recipe.model_dump(mode="json", exclude_unset=True) for name, recipe in self.stages.items()}
        if not self.multi:
            return next(iter(written.values()))
        latest: dict[str, str] = {}
        for name, data in written.items():
            del data["output_dir"]
            # Links between stages are left implied, so that they follow another output_dir.
            if latest.get("policy") == (data["model"].get("adapter") or data["model"]["name_or_path"]):
                data["model"] = {k: v for k, v in data["model"].items() if k not in ("adapter", "name_or_path")}
            if "reward" in latest and latest["reward"] == data.get("reward", {}).get("model"):
                del data["reward"]["model"]
            latest["reward" if data["stage"] == "reward" else "policy"] = stages.final_folder(self.stages[name])
        return {"output_dir": self.output_dir, "stages": [{"name": name, **data} for name, data in written.items()]}

    def locate(self, stage_name: str, key: str) -> str:
        """Return where a stage's key was written, as in `file.yaml:12`, or else the nearest section around it."""
        return _place(self, list(self.stages).index(stage_name) if self.multi else None, key)

    def describe(self, stage_name: str, problem: Problem) -> str:
        """Word a problem of one stage with its file, line and key."""
        stage = f" (stage {stage_name})" if self.multi else ""
        return f"{self.locate(stage_name, problem.key)}: {problem}{stage}"

    def missing_inputs(self, names: Sequence[str] | None = None) -> list[str]:
        """Describe the input paths of these stages that do not exist, and that no earlier one of them will write."""
        found: list[str] = []
        written: list[str] = []
        for name in names or self.stages:
            found += [self.describe(name, problem) for problem in paths.missing_inputs(self.stages[name], written)]
            written.append(self.stages[name].output_dir)
        return found


def load(source: str | Path, overrides: Sequence[str] = ()) -> Pipeline:
    """Load a recipe by its path or shipped name. All that is wrong with it is raised at once, as an InputError."""
    path = _find_recipe(str(source))
    document = read_yaml(path)
    if not isinstance(document.data, dict):
        what = "is empty" if document.data is None else "is not a recipe"
        raise InputError(f"{path}:1: {what}. A recipe has keys such as `stage: sft`; see `tuner recipes`.")
    apply_overrides(document, overrides)
    for key in document.blank:
        if key[-1] == "lora" and keys.get(document.data, key) is None and document.places.get(key) != "command line":
            advice = "has no value. Write `lora: {}` for LoRA with the defaults, or `lora: null` to train all weights."
            document.problems.append(f"{document.places.get(key, path)}: lora: {advice}")
    return _build(document, path.parent)


def from_data(data: dict[str, Any], overrides: Sequence[str] = ()) -> Pipeline:
    document = Document("recipe", keys.merged(None, data))
    apply_overrides(document, overrides)
    return _build(document, None)


def changed(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """Return a copy with these dotted keys set. Only types and bounds are checked."""
    data = recipe.model_dump(exclude_unset=True)
    for dotted, value in changes.items():
        keys.put(data, keys.split(dotted), keys.merged(None, value))
    try:
        return Recipe.model_validate(data)
    except ValidationError:
        raise InputError(*map(str, validate(data)[1])) from None


def _find_recipe(source: str) -> Path:
    path = Path(paths.expand_home(source))
    exists, is_folder = os.path.exists(path), os.path.isdir(path)  # noqa: PTH110, PTH112 - these never raise
    if exists and not is_folder:
        return path
    if (name := source.removesuffix(".yaml")) in shipped.names():
        return shipped.path(name)
    if is_folder:
        hint = f" To repeat that run, name {path / 'recipe.yaml'}." if (path / "recipe.yaml").is_file() else ""
        raise InputError(f"{source}: is a folder, not a recipe.{hint}")
    raise InputError(f"{source}: no such file. {shipped.suggestion(path.stem)}")


def _build(document: Document, folder: Path | None) -> Pipeline:
    data = document.data
    if isinstance(data.get("output_dir"), str):
        data["output_dir"] = paths.expand_home(data["output_dir"])
    multi = "stages" in data
    expansion = stages.expand(data) if multi else _single(data)
    pipeline = Pipeline(Path(document.name), str(data.get("output_dir")), {}, multi, document.places)
    if problems := document.problems + _describe_all(pipeline, data, expansion.problems):
        raise InputError(*sorted(problems, key=_line_number))
    found: dict[str, Recipe] = {}
    for name, recipe in expansion.stages.items():
        found[name] = paths.with_absolute_inputs(recipe, folder, list(map(stages.final_folder, found.values())))
    return replace(pipeline, stages=found)


def _single(data: dict[str, Any]) -> stages.Expansion:
    recipe, problems = validate(data)
    return stages.Expansion({recipe.stage: recipe} if recipe else {}, [(None, problem) for problem in problems])


def _place(pipeline: Pipeline, index: int | None, dotted: str) -> str:
    stage: Key = () if index is None else ("stages", index)
    key = keys.split(dotted)
    candidates = [(dotted,), *(key[:length] for length in range(len(key), 0, -1))]
    for candidate in candidates:
        if place := pipeline.places.get((*stage, *candidate)) or pipeline.places.get(candidate):
            return place
    return pipeline.places.get(stage, str(pipeline.path))


def _describe_all(pipeline: Pipeline, data: dict[str, Any], problems: list[tuple[int | None, Problem]]) -> list[str]:
    """Word each problem once, though a wrong default shows up in every stage."""
    names = {index: name for name, index in stages.stage_names(data).items()}
    affected: dict[str, list[str]] = {}
    for index, problem in problems:
        place = _place(pipeline, index, problem.key)
        affected.setdefault(f"{place}: {problem}", []).extend([names[index]] if index in names else [])
    return [text + (f" (stage {', '.join(where)})" if where else "") for text, where in affected.items()]


def _line_number(problem: str) -> int:
    line = problem.partition(": ")[0].rpartition(":")[2]
    return int(line) if line.isdecimal() else 0
