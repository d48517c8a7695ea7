import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tuner.cli import app
from tuner.recipe import shipped

DS_CONFIGS = Path(__file__).resolve().parents[2] / "ds_configs"
FLAGS = {
    "zero0": "--stage 0",
    "zero1": "--stage 1",
    "zero2": "--stage 2",
    "zero2_offload": "--stage 2 --offload-optimizer cpu",
    "zero3": "--stage 3",
    "zero3_offload": "--stage 3 --offload-optimizer cpu --offload-param cpu",
    "zero3_nvme": "--stage 3 --offload-optimizer nvme --offload-param nvme --nvme-path /local_nvme",
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.yaml").write_text("stage: sft\noutput_dir: o\nmodel: {name_or_path: org/base}\ndata: {train: rows.jsonl}\n")
    Path("ds.json").write_text('{"train_batch_size": 10, "zero_optimization": {"stage": 2}}')


def tuner(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_validate_passes_every_shipped_recipe():
    result = tuner(f"validate {' '.join(shipped.names())}")
    assert (result.exit_code, result.stdout.count(": ok")) == (0, len(shipped.names()))


def test_validate_goes_on_past_a_bad_recipe_and_warns_of_missing_inputs():
    Path("bad.yaml").write_text("stage: [")
    result = tuner("validate bad.yaml r.yaml seed=3")
    assert (result.exit_code, result.stdout) == (2, "r.yaml: ok (sft)\n")
    assert "error: bad.yaml:1:" in result.stderr
    assert "warning: r.yaml:4: data.train.0.path: rows.jsonl does not exist" in result.stderr


def test_validate_reads_the_users_deepspeed_file():
    result = tuner("validate r.yaml deepspeed.config=ds.json deepspeed.zero_stage=3")
    assert result.exit_code == 2 and "stage is 2, but the recipe's deepspeed.zero_stage is 3" in result.stderr


def test_recipes_lists_each_with_its_first_comment_and_prints_one():
    text = shipped.path("quickstart").read_text()
    listed = dict(line.split(maxsplit=1) for line in tuner("recipes").stdout.splitlines())
    assert list(listed) == shipped.names() and f"# {listed['quickstart']}\n" == text.splitlines(keepends=True)[0]
    assert tuner("recipes quickstart").stdout == text
    assert tuner("recipes ../README").exit_code == 2


def test_env_shows_versions_and_no_token(monkeypatch):
    import torch

    monkeypatch.setenv("HF_TOKEN", "hunter2")
    output = tuner("env").stdout
    assert torch.__version__.partition("+")[0] in output and "hunter2" not in output


def test_the_shipped_deepspeed_files_are_the_commands_output():
    assert {file.stem for file in DS_CONFIGS.glob("*.json")} == set(FLAGS)
    for name, flags in FLAGS.items():
        fix = f"regenerate it: tuner ds-config {flags} -o ds_configs/{name}.json --overwrite"
        assert (DS_CONFIGS / f"{name}.json").read_text() == tuner(f"ds-config {flags}").stdout, fix


def test_ds_config_works_out_a_recipes_sizes():
    batch = "train.global_batch_size=64 train.micro_batch_size=2"
    config = json.loads(tuner(f"ds-config --recipe llama70b_ppo_lora --gpus 8 --dtype fp16 {batch}").stdout)
    assert (config["gradient_accumulation_steps"], config["fp16"]) == (4, {"enabled": True})
    assert config["zero_optimization"]["reduce_bucket_size"] == 8192**2


def test_ds_config_asks_which_stage_when_they_differ():
    assert "--only: sft, reward, ppo" in tuner("ds-config --recipe opt13b_rlhf").stderr
    config = json.loads(tuner("ds-config --recipe opt13b_rlhf --only reward").stdout)
    assert config["zero_optimization"] == {"stage": 0}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "choose a ZeRO stage"),
        ("--stage 2 --offload-param cpu", "--offload-param: needs --stage 3"),
        ("--stage 3 --offload-param nvme", "--nvme-path: is required"),
        ("--stage 2 --gpus 2", "need a recipe"),
        ("--recipe r.yaml --dtype fp32", "plain torch"),
        ("--stage 2 -o .", "cannot be written"),
    ],
)
def test_ds_config_refuses_flags_that_do_not_fit(flags, message):
    result = tuner(f"ds-config {flags}")
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


@pytest.mark.parametrize("command", ["ds-config --stage 1", "import ds.json"])
def test_another_file_is_overwritten_only_when_asked(command):
    Path("mine").write_text("precious")
    assert (tuner(f"{command} -o mine").exit_code, Path("mine").read_text()) == (2, "precious")
    assert tuner(f"{command} -o mine --overwrite").exit_code == tuner(f"{command} -o mine").exit_code == 0
    assert Path("mine").read_text() == tuner(command).stdout


def test_the_light_commands_never_import_torch():
    lines = [
        "--help",
        "validate quickstart",
        "ds-config --recipe llama70b_ppo_lora",
        "import ds.json",
        "recipes",
        "schema",
    ]
    program = (
        "import sys; from tuner.cli import app\n"
        f"for line in {lines}: assert not app(line.split(), standalone_mode=False), line\n"
        "assert not {'torch', 'transformers', 'deepspeed', 'datasets', 'numpy'} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
