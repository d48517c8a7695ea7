import math

import pytest

from tuner.runs.health import warnings

RECIPE = {"stage": "ppo", "model": {"dtype": "fp32"}, "rollout": {"max_new_tokens": 64, "top_p": 1.0}}
HEALTHY = {
    "kl": 8.0,
    "ratio": 1.0,
    "approx_kl": 0.005,
    "sampler_kl": 0.001,
    "clip_fraction": 0.05,
    "explained_variance": 0.4,
    "entropy": 2.0,
    "response_length": 40,
    "equal_groups": 0.3,
    "grad_norm": 1.0,
}
SYMPTOMS = [
    ({"kl": -2.0}, "KL stays negative"),
    ({"kl": 45.0}, "KL is running away"),
    ({"response_length": 63}, "stuck at the cap"),
    ({"explained_variance": -0.1}, "critic explains nothing"),
    ({"entropy": 0.2}, "Entropy has collapsed"),
    ({"equal_groups": 0.9}, "groups have equal scores"),
    ({"clip_fraction": 0.3}, "Updates are too large"),
    ({"approx_kl": 0.05}, "Updates are too large"),
    ({"sampler_kl": 0.05}, "sampler and the trainer disagree"),
    ({"grad_norm": None}, "gradient is not finite"),
    ({"grad_norm": math.inf}, "gradient is not finite"),
]


def run(healthy, sick=0, **symptom):
    """Healthy steps, then sick ones, with an evaluation before, between and after."""
    rows = [{"step": 0, "eval_score": 0.0}]
    for step in range(1, healthy + sick + 1):
        start = {"kl": 0.0} if step == 1 else {}
        rows += [{"step": step} | HEALTHY | (symptom if step > healthy else {}) | start, {"step": step, "eval_kl": 1.0}]
    return rows


@pytest.mark.parametrize(("symptom", "words"), SYMPTOMS)
def test_a_lasting_symptom_gives_one_warning_with_a_stable_text(symptom, words):
    (message,) = warnings(run(40, 10, **symptom), RECIPE)
    assert words in message
    worse = {name: value and value * 1.01 for name, value in symptom.items()}
    assert warnings(run(40, 25, **worse), RECIPE) == [message]


@pytest.mark.parametrize("symptom", [symptom for symptom, _ in SYMPTOMS])
def test_a_rehearsal_or_one_odd_step_is_quiet(symptom):
    assert warnings(run(0, 2, **symptom), RECIPE) == []
    assert warnings(run(40, 1, **symptom), RECIPE) == []


def test_missing_numbers_are_quiet():
    assert warnings([], {}) == []
    assert warnings([{"step": step, "loss": 1.0, "kl": None, "ratio": None} for step in range(1, 50)], {}) == []


def test_noise_around_zero_is_not_a_negative_kl():
    assert warnings([{"step": step, "kl": 0.1 if step % 2 else -0.6} for step in range(1, 30)], RECIPE) == []


def test_a_negative_kl_blames_the_sampling_keys_only_if_they_are_set():
    rows = run(0, 12, kl=-2.0)
    assert "rollout.top_p" not in warnings(rows, RECIPE)[0]
    assert "rollout.top_p" in warnings(rows, {"rollout": {"top_p": 0.9}})[0]


def test_the_first_ratio_is_judged_at_once_and_by_the_precision():
    rows = run(0, 1, ratio=1.005)
    assert "first ratio is not 1" in warnings(rows, RECIPE)[0]
    assert warnings(rows, {"model": {"dtype": "bf16"}}) == []


def test_the_kl_limit_follows_the_target_the_length_and_the_start():
    assert warnings(run(40, 10, kl=45.0), RECIPE | {"ppo": {"kl_target": 20}}) == []
    assert "running away" in warnings(run(40), RECIPE | {"ppo": {"kl_target": 2}})[0]
    assert warnings(run(40, 10, kl=45.0, response_length=1000), {}) == []
    assert warnings([{"step": step, "kl": 45.0} for step in range(1, 30)], {}) == []


def test_a_new_critic_gets_time_and_a_fixed_length_is_no_fault():
    assert warnings(run(0, 30, explained_variance=-1.0), RECIPE) == []
    assert warnings(run(0, 30, response_length=64), {"rollout": {"max_new_tokens": 64, "min_new_tokens": 64}}) == []
