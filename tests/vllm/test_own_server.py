"""Runs in which tuner starts vLLM. Each start takes some twenty seconds, so a run shows several things."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import tuner
from tests import calling, tiny
from tests.vllm.conftest import servers_under
from tuner.distributed.nodes import free_port
from tuner.errors import RunError
from tuner.jobs.pipeline import train
from tuner.rollout.vllm import replica
from tuner.rollout.vllm.client import Client

pytestmark = pytest.mark.vllm

VLLM = {"rollout.mode": "vllm", "train.learning_rate": 3e-3, "train.lr_scheduler": "constant"}
SCORED = {"reward.model": None, "reward.functions": "tuner.tools.doctor.checks:score"}


def run(kit, stage, folder, changes=None, **options):
    train(kit.pipeline(stage, folder, VLLM | (changes or {})), **options)
    return folder


def assert_agrees_while_learning(folder):
    rows = tiny.steps(folder)
    assert len(rows) == 4 and max(row["sampler_kl"] for row in rows) < 1e-8
    assert rows[0]["tokens"] > 4 * 128 and all(row["correction_clipped"] == 0 for row in rows)
    assert abs(rows[-1]["kl"]) > 1e-3  # the policy has moved


def before_completion(monkeypatch, action):
    """Call `action(n)` as the run's nth request is about to go."""
    post, count = Client.post, iter(range(1, 10**6))

    def watched(self, route, **body):
        if route == "/v1/completions":
            action(next(count))
        return post(self, route, **body)

    monkeypatch.setattr(Client, "post", watched)


@pytest.fixture(scope="module")
def unbroken(kit, tmp_path_factory):
    """PPO with a new adapter on a frozen one."""
    return run(kit, "ppo", tmp_path_factory.mktemp("unbroken"), {"data.eval": kit.data})


def test_a_stack_of_adapters_travels_as_one(unbroken):
    assert_agrees_while_learning(unbroken)
    log = (unbroken / "logs" / "vllm-0.log").read_text()
    assert "--host 127.0.0.1" in log and "--max-lora-rank 8" in log and log.count("Loaded new LoRA adapter") == 5
    assert not servers_under()


def test_episodes_with_a_tool_go_on_from_the_sampled_ids(kit, tmp_path):
    base = calling.write_model(tmp_path / "base", [calling.call("add", a=1, b=2)], head_size=32)
    changes = calling.with_tools(tmp_path) | VLLM | {"grpo.group_size": 4, "train.global_batch_size": 8}
    changes |= {"data.eval": kit.data, "rollout.eval_samples": 2, "rollout.eval_temperature": 0.6}
    train(tiny.pipeline("grpo", tmp_path / "run", base, kit.data, changes | {"rollout.max_new_tokens": 100}))
    assert_agrees_while_learning(tmp_path / "run")
    said = [turn["content"] for sample in tiny.samples(tmp_path / "run") for turn in sample["messages"][1:2]]
    assert set(said) == {"3"} and "eval_pass@2" in tiny.evaluations(tmp_path / "run")[0]


def test_added_tokens_travel_as_merged_weights_to_a_server_on_each_node(kit, tmp_path):
    """With filters at another temperature, rope scaling, and sleep."""
    changes = {"model.special_tokens": ["<a>"], "model.added_tokens": ["<b>"], "data.system": "<a><b>"}
    changes |= {"rollout.temperature": 0.7, "rollout.top_p": 0.9, "rollout.top_k": 50, "model.rope_scaling.factor": 2}
    changes |= {"rollout.vllm": {"weights_dir": str(tmp_path / "weights"), "sleep": True}} | SCORED
    assert_agrees_while_learning(run(kit, "grpo", tmp_path / "one", changes))
    assert not any((tmp_path / "weights").iterdir())

    changes |= tiny.on_ranks(3, nproc=1) | {"launch.nnodes": 2, "launch.master_addr": "127.0.0.1"}
    recipe = tiny.write_recipe(tmp_path / "recipe.yaml", kit.pipeline("grpo", tmp_path / "two", VLLM | changes))
    command = [sys.executable, "-m", "tuner", "train", recipe, f"launch.master_port={free_port()}"]
    nodes = [subprocess.Popen([*command, f"launch.node_rank={node}"]) for node in range(2)]
    try:
        assert [node.wait(400) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    assert len(list(tmp_path.glob("two/logs/vllm-*.log"))) == 2
    tiny.assert_same_run(tmp_path / "two", tmp_path / "one")


def test_a_killed_or_hung_server_is_restarted_and_changes_nothing(kit, unbroken, tmp_path, monkeypatch):
    def fault(number):
        if number in (6, 18):
            (server,) = servers_under()
            server.send_signal(signal.SIGKILL if number == 6 else signal.SIGSTOP)

    before_completion(monkeypatch, fault)
    run(kit, "ppo", tmp_path, {"data.eval": kit.data, "rollout.vllm.timeout": 20, "rollout.vllm.sleep": True})
    tiny.assert_same_run(tmp_path, unbroken, 1e-5)
    log = (tmp_path / "logs" / "rank-0.log").read_text()
    assert log.count("Restarting it") == 2 and "finished no response in 20 s" in log
    assert not servers_under()


def test_a_server_that_keeps_dying_saves_the_run_and_is_quoted(kit, tmp_path, monkeypatch):
    monkeypatch.setattr(replica, "RESTARTS", 1)
    before_completion(monkeypatch, lambda number: number > 4 and [server.kill() for server in servers_under()])
    with pytest.raises(RunError, match=r"(?s)after 1 restarts. From its log, vllm-0.log:\n.*APIServer"):
        run(kit, "ppo", tmp_path, {"rollout.micro_batch_size": 1})
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-1"]
    assert not servers_under()


def test_a_server_that_cannot_start_is_quoted(kit, tmp_path):
    with pytest.raises(RunError, match=r"(?s)ended while starting.*unrecognized arguments: --no-such-flag"):
        run(kit, "ppo", tmp_path, {"rollout.vllm.args": "--no-such-flag"})


def test_sigkill_leaves_no_server_and_zero3_resumes_to_one_processs_result(kit, unbroken, tmp_path):
    changes = VLLM | tiny.on_ranks(3) | {"data.eval": kit.data, "train.save_steps": 1}
    changes |= {"rollout.vllm.weights_dir": str(tmp_path / "weights")}
    recipe = tiny.write_recipe(tmp_path / "recipe.yaml", kit.pipeline("ppo", tmp_path / "run", changes))
    command = [sys.executable, "-m", "tuner", "train", recipe, "--resume"]
    first, deadline = subprocess.Popen(command), time.monotonic() + 400
    try:
        while not (tmp_path / "run/checkpoints/step-2").exists():
            assert first.poll() is None and time.monotonic() < deadline
            time.sleep(0.02)
        family = psutil.Process(first.pid).children(recursive=True)
        assert len(servers_under(first.pid)) == 1
    finally:
        first.kill()
        first.wait()
    _, alive = psutil.wait_procs(family, timeout=10)
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
    assert not any((tmp_path / "weights").iterdir()) and not Path(tmp_path, "run/final").exists()

    subprocess.run(command, check=True, timeout=400)
    tiny.assert_same_run(tmp_path / "run", unbroken)


def test_eval_uses_vllm_as_the_run_did_and_can_do_without(unbroken):
    logged = tiny.evaluations(unbroken)[-1]["eval_score"]
    assert tuner.evaluate(unbroken)["metrics"]["score"]["result"]["value"] == pytest.approx(logged, abs=1e-5)
    built_in = tuner.evaluate(unbroken, ["rollout.mode=auto"])["metrics"]["score"]["result"]["value"]
    assert built_in != pytest.approx(logged, abs=1e-5)
