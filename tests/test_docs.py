"""The manual's commands, recipes and links are checked like code."""

import re
import shlex
from pathlib import Path

import pytest
import typer
import yaml

from tuner.cli import app
from tuner.recipe import keys, shipped
from tuner.recipe.loading import from_data, load

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [(page.name, block) for page in PAGES for block in pattern.findall(page.read_text())]


def commands():
    lines = [(page, line) for page, block in blocks("sh") for line in block.replace("\\\n", " ").splitlines()]
    found = [(page, re.search(r"(?:^|[ /])tuner ([a-z].*)", line.partition(" #")[0])) for page, line in lines]
    return [(page, match.group(1)) for page, match in found if match]


@pytest.mark.parametrize(("page", "line"), commands())
def test_command_parses_and_its_recipe_loads(monkeypatch, page, line):
    monkeypatch.chdir(ROOT)
    name, *words = shlex.split(re.split(r" [|<>] ", line)[0])
    arguments = typer.main.get_command(app).commands[name].make_context(name, words).params
    recipe = arguments.get("recipe")
    if recipe and (recipe in shipped.names() or Path(recipe).is_file()):
        assert load(recipe, arguments.get("overrides") or []).stages


@pytest.mark.parametrize(("page", "block"), blocks("yaml"))
def test_recipe_or_fragment_is_valid(page, block):
    data = yaml.safe_load(block)
    if "output_dir" not in data:
        stage = "ppo" if "reward" in data else "sft"
        data = keys.merged(
            {"stage": stage, "output_dir": "x", "model": {"name_or_path": "a/b"}, "data": {"train": "c"}}, data
        )
    assert from_data(data).stages


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])
