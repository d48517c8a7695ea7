"""Kill a PPO run with SIGKILL at seeded moments, resume it each time, and compare it with an unbroken run.

    python benchmarks/soak.py [--kills 20] [--nproc 2]

Every second kill lands in the middle of a save. With several ranks, kills hit `tuner` itself or one of the ranks.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ.update(HF_HUB_OFFLINE="1", TUNER_DEVICE="cpu", OMP_NUM_THREADS="1")

from tests import tiny
from tuner.jobs.pipeline import train

PATIENCE = 300  # seconds for a run to reach the moment of its kill


def wait_for(condition, run):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if run.poll() is not None or time.monotonic() > deadline:
            raise SystemExit(f"The run ended or hung before its kill, with status {run.returncode}.")
        time.sleep(0.001)


def kill_once(command, folder, rng, in_save):
    """Return whether the kill left half a checkpoint behind."""
    metrics = folder / "metrics.jsonl"
    started = time.time()

    def drafts():
        return list(folder.glob("checkpoints/.step-*.partial/*"))

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        if not any(" step " in line and " left" in line for line in run.stderr):
            raise SystemExit(f"The run did not resume: see {folder / 'logs'}")
        family = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
        if in_save:
            files = rng.randint(1, 3)
            wait_for(lambda: len(drafts()) >= files, run)
            victims = family[::-1]
        else:
            size = metrics.stat().st_size
            wait_for(lambda: metrics.stat().st_size > size and not drafts(), run)
            time.sleep(rng.uniform(0, 0.3))
            victims = [rng.choice([family[0], *family[2:]])]
        for process in victims:
            process.kill()
        left = [p for p in psutil.wait_procs(family, timeout=30)[1] if p.status() != psutil.STATUS_ZOMBIE]
        if left:
            raise SystemExit(f"Processes outlived the kill by 30 s: {left}")
    print(f"killed after {time.time() - started:.1f} s, at step {len(tiny.steps(folder))}", flush=True)
    return bool(drafts())


def soak(root, kills, nproc, seed):
    kit = tiny.Kit.write(root)
    changes = {"train.max_steps": 6 * kills, "train.save_steps": 1, "train.keep_checkpoints": 1}
    changes |= {"ppo.kl_target": 0.1, "ppo.kl_horizon": 100, "data.eval": 0.2, "train.eval_steps": 3}
    layout = tiny.on_ranks(3, nproc) if nproc > 1 else {}
    pipeline = kit.pipeline("ppo", root / "killed", changes | layout)
    command = [sys.executable, "-m", "tuner", "train", tiny.write_recipe(root / "recipe.yaml", pipeline), "--resume"]
    rng = random.Random(seed)
    in_save = [kill_once(command, root / "killed", rng, in_save=kill % 2 == 0) for kill in range(kills)]
    train(pipeline, resume=True)
    train(kit.pipeline("ppo", root / "unbroken", changes | layout))
    tiny.assert_same_run(root / "killed", root / "unbroken", tolerance=0)
    print(f"{kills} kills, {sum(in_save[::2])} of them in a save: metrics, samples and weights are bit-identical.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--nproc", type=int, default=1, help="more than one runs under ZeRO-3")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="keep the runs here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        soak(args.folder or Path(scratch), args.kills, args.nproc, args.seed)


if __name__ == "__main__":
    main()
