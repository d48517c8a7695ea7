"""Run folders that earlier releases wrote still resume. Never rewrite a fixture: add one for a new format.

Each holds a tiny random model, model-written rows, a PPO run that stopped after step 2, and what the unbroken run gave.
"""

import shutil
from pathlib import Path

import pytest

from tests import tiny
from tuner.jobs.pipeline import train
from tuner.recipe.loading import load
from tuner.runs.checkpoint import FORMAT_VERSION

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_run_folder_resumes_and_ends_where_its_release_did(tmp_path, monkeypatch, version):
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "copy"))
    train(load("recipe.yaml"), resume=True)
    assert "from step 2" in Path("run/logs/rank-0.log").read_text()
    assert [row["response"] for row in tiny.samples("run")] == [row["response"] for row in tiny.samples("unbroken")]
    for row, expected in zip(tiny.steps("run"), tiny.steps("unbroken"), strict=True):
        for name in ("loss", "grad_norm", "score", "kl", "kl_coef", "learning_rate"):
            assert row[name] == pytest.approx(expected[name], abs=1e-4)
