import textwrap

import pytest

from tuner.errors import InputError
from tuner.recipe.loading import from_data


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    """Write a file under the working directory, and return its relative name."""

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text).lstrip("\n"))
        return name

    return write


@pytest.fixture(scope="session")
def recipe():
    """Make a one-stage recipe from the least that it needs and these overrides."""

    def recipe(*overrides, stage="sft"):
        data = {
            "stage": stage,
            "output_dir": "out",
            "model": {"name_or_path": "org/base"},
            "data": {"train": "org/rows"},
        }
        if stage in ("ppo", "grpo"):
            data["reward"] = {"model": "org/reward"}
        return from_data(data, overrides).stages[stage]

    return recipe


@pytest.fixture(scope="session")
def refusal():
    """Call a function that must refuse its input, and return the message."""

    def refusal(function, *args, **kwargs):
        with pytest.raises(InputError) as caught:
            function(*args, **kwargs)
        return str(caught.value)

    return refusal
