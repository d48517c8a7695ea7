"""Each formula against numbers worked out by hand."""

import math

import pytest
import torch
from torch import tensor

from tuner.objectives import advantages, policy, preference, routing


def close(actual, expected):
    torch.testing.assert_close(actual, tensor(expected), atol=1e-4, rtol=0)


def test_score_lands_on_the_last_token_and_kl_on_every_one():
    close(advantages.token_rewards(tensor([1.0, -2.0, 0.5]), score=3.0, kl_coef=0.1), [-0.1, 0.2, 2.95])


def test_gae():
    # deltas: 0 + .9 x 2 - 1 = .8;  1 + .9 x .5 - 2 = -.55;  2 + 0 - .5 = 1.5.  Each carries on with .9 x .5.
    close(advantages.gae(tensor([0.0, 1.0, 2.0]), tensor([1.0, 2.0, 0.5]), gamma=0.9, lam=0.5), [0.85625, 0.125, 1.5])


def test_whitening_uses_the_joint_mean_and_takes_empty_parts():
    first, empty, second = advantages.whiten([tensor([1.0, 2.0]), tensor([]), tensor([10.0, 20.0, 30.0])])
    deviation = math.sqrt((1 + 4 + 100 + 400 + 900) / 5 - 12.6**2)
    close(first, [-11.6 / deviation, -10.6 / deviation])
    close(second, [-2.6 / deviation, 7.4 / deviation, 17.4 / deviation])
    assert not len(empty)


@pytest.mark.parametrize(
    ("kind", "expected"), [("dr_grpo", [-1.0, 0.0, 1.0]), ("grpo", [-0.9999, 0.0, 0.9999]), ("rloo", [-1.5, 0.0, 1.5])]
)
def test_group_advantages(kind, expected):
    close(advantages.group_advantages(tensor([[1.0, 2.0, 3.0], [5.0, 5.0, 5.0]]), kind), [expected, [0.0] * 3])


def test_equal_scores_have_no_advantage_even_where_their_mean_is_rounded():
    scores = tensor([[tenths / 10] * 3 + [float("nan")] for tenths in range(1, 10)])
    assert not advantages.group_advantages(scores, "grpo").any()


def test_explained_variance():
    assert advantages.explained_variance(tensor([0.5, 1.5]), tensor([0.0, 2.0])) == pytest.approx(0.75)
    assert advantages.explained_variance(tensor([0.5, 1.5]), tensor([1.0, 1.0])) == 0


def test_scores_are_centred_on_the_first_rollout_then_scaled_then_clipped():
    scale = advantages.ScoreScale()
    scale.observe([1.0, 3.0])
    scale.observe([5.0, 7.0])  # all four have a variance of 5
    assert scale.apply(7.0, center=True, normalise=False, clip=None) == 5
    assert scale.apply(7.0, center=True, normalise=True, clip=None) == pytest.approx(math.sqrt(5))
    assert scale.apply(-7.0, center=False, normalise=True, clip=2.0) == -2


def test_policy_loss_is_clipped_only_where_the_ratio_has_already_moved_the_wanted_way():
    ratios, advantage = tensor([1.5, 0.5, 1.5, 0.5, 9.0]), tensor([2.0, 2.0, -2.0, -2.0, -2.0])
    loss, clipped = policy.clipped_policy_loss(ratios, advantage, 0.2)
    close(loss, [-2.4, -1.0, 3.0, 1.6, 18.0])
    assert clipped.tolist() == [True, False, False, True, False]
    close(policy.clipped_policy_loss(ratios, advantage, 0.2, dual_clip=3)[0], [-2.4, -1.0, 3.0, 1.6, 6.0])


def test_value_loss_takes_the_worse_of_clipped_and_free():
    values, old, returns = tensor([1.0, 1.0]), tensor([0.0, 0.0]), tensor([1.0, -1.0])
    close(policy.clipped_value_loss(values, old, returns, 0.2), [0.32, 2.0])
    close(policy.clipped_value_loss(values, old, returns, None), [0.0, 2.0])


def test_huge_log_ratios_leave_loss_and_gradient_finite():
    log_prob = tensor([100.0, -100.0, 100.0, -100.0], requires_grad=True)
    ratios = policy.ratio(log_prob, torch.zeros(4))
    loss = policy.clipped_policy_loss(ratios, tensor([1.0, 1.0, -1.0, -1.0]), 0.2)[0] + policy.kl_k3(
        log_prob, torch.zeros(4)
    )
    loss.sum().backward()
    assert loss.isfinite().all() and log_prob.grad.isfinite().all()


def test_k3():
    close(policy.kl_k3(tensor([0.0, 1.0, -1.0]), torch.zeros(3)), [0.0, 1 / math.e, math.e - 2])


@pytest.mark.parametrize(("kl", "expected"), [(60.0, 0.102), (6.6, 0.101), (0.0, 0.098)])
def test_adaptive_kl_coef(kl, expected):
    assert policy.adapted_kl_coef(0.1, kl, target=6, sequences=1000, horizon=10_000) == pytest.approx(expected)


def test_preference_losses():
    margin = tensor([math.log(3)])  # chosen wins with probability 3/4
    close(preference.bradley_terry(margin), [0.28768])
    close(preference.bradley_terry(margin, 0.1), [0.9 * 0.28768 + 0.1 * 1.38629])
    close(preference.robust(margin, 0.1), [(0.9 * 0.28768 - 0.1 * 1.38629) / 0.8])
    close(preference.hinge(tensor([0.25, 2.0])), [0.75, 0.0])
    close(preference.ipo(tensor([2.0]), beta=0.1), [9.0])
    close(preference.log_odds(tensor([math.log(0.75)])), [math.log(3)])
    close(preference.kto(margin.repeat(2) + 1, tensor([True, False]), kl=1.0, beta=1.0), [0.25, 0.75])
    assert preference.log_odds(tensor([0.0])).isfinite()


def test_load_balancing_is_one_when_even_and_the_expert_count_when_one_takes_all():
    close(routing.load_balancing(100 * torch.eye(4)[None], 1), 1.0)
    close(routing.load_balancing(100 * torch.eye(4)[[0, 0, 0]][None], 1), 4.0)
