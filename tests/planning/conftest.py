import json

import pytest
from typer.testing import CliRunner

from tests import tiny
from tuner.cli import app


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    """Shipped recipes name results under runs/, which must not be found."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", tiny.pairs(7))


@pytest.fixture
def command():
    return lambda *arguments: CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def plan(command):
    """The JSON of `tuner plan`."""

    def run(*arguments):
        result = command(*arguments, "--json")
        assert result.exit_code in (0, 1), result.stderr
        data = json.loads(result.stdout)
        assert result.exit_code == (not data["fits"])
        return data

    return run


@pytest.fixture
def write_recipe(tmp_path):
    def write(model, **sections):
        recipe = {"stage": "sft", "output_dir": "out", "model": {"name_or_path": str(model)}, "data": {"train": "a/b"}}
        if "stages" in sections:
            del recipe["stage"]
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | sections))
        return tmp_path / "recipe.yaml"

    return write
