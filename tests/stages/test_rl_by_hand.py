"""PPO and GRPO, written again in the most literal way on stock peft models, one unpadded sequence at a time."""

import pytest
import torch

from tests import tiny
from tuner.data.examples import Tokens
from tuner.jobs.pipeline import train
from tuner.rollout.modes import Gathered


@pytest.fixture
def rollouts(monkeypatch):
    """The token ids of each rollout."""
    seen, generate = [], Gathered.generate

    def recording(self, requests):
        responses = generate(self, requests)
        seen.append([(Tokens.answer(a.prompt, b.ids), b.stopped) for a, b in zip(requests, responses, strict=True)])
        return responses

    monkeypatch.setattr(Gathered, "generate", recording)
    return seen


def trainable(model, *parts):
    parameters = [value for name, value in model.named_parameters() if any(part in name for part in parts)]
    return [parameter.requires_grad_() for parameter in parameters]


def stock_score(scorer, tokens):
    return scorer(torch.tensor([tokens.ids])).logits.item()


def stock_values(critic, tokens):
    hidden = critic.model(torch.tensor([tokens.ids])).last_hidden_state[0]
    return critic.score(hidden)[-tokens.target_count - 1 : -1, 0]


@pytest.mark.parametrize("epochs", [1, 2])
def test_ppo_matches_a_literal_implementation_over_three_steps(kit, tmp_path, rollouts, epochs):
    classifier = tiny.write_model(tmp_path / "classifier", seed=5, num_labels=1)
    ppo = {"update_epochs": epochs, "kl_coef": 0.3, "gamma": 0.9, "lam": 0.8, "value_coef": 0.5, "score_clip": 0.5}
    ppo |= {"missing_stop_penalty": 0.25, "clip_range": 0.02, "value_clip_range": 0.05, "kl_target": 1, "kl_horizon": 8}
    changes = {"ppo": ppo, "lora": None, "reward.model": classifier, "model.adapter": kit.sft, "critic.lora": None}
    changes |= {"model.chat_template": "none", "rollout.temperature": 0.7, "rollout.top_k": 50}
    changes |= {"critic.learning_rate": 2e-4, "train.lr_scheduler": "constant", "train.max_steps": 3}
    train(tiny.pipeline("ppo", tmp_path / "run", kit.model, kit.data, changes | {"train.max_grad_norm": 0}))

    policy, reference = tiny.stock(kit.model, kit.sft), tiny.stock(kit.model, kit.sft)
    scorer, critic = tiny.stock(classifier, scorer=True), tiny.stock(classifier, scorer=True)
    groups = [{"params": trainable(policy, "lora_"), "lr": 1e-3}, {"params": trainable(critic, ""), "lr": 2e-4}]
    adam = torch.optim.Adam(groups, eps=1e-5)
    centre, beta = None, 0.3
    for rollout, row in zip(rollouts, tiny.steps(tmp_path / "run"), strict=True):
        sequences = [tokens for tokens, _ in rollout]
        with torch.no_grad():
            scores = torch.tensor([stock_score(scorer, tokens) - 0.25 * (not stopped) for tokens, stopped in rollout])
            centre = scores.mean() if centre is None else centre
            old = [tiny.stock_log_probs(policy, tokens, 0.7) for tokens in sequences]
            kl = [
                own - tiny.stock_log_probs(reference, tokens, 0.7) for own, tokens in zip(old, sequences, strict=True)
            ]
            values = [stock_values(critic, tokens) - centre for tokens in sequences]
        advantages = []
        for score, penalty, value in zip(scores, kl, values, strict=True):
            reward = -beta * penalty
            reward[-1] += (score - centre).clamp(-0.5, 0.5)
            delta = reward + 0.9 * torch.cat([value[1:], torch.zeros(1)]) - value
            advantages += [sum(0.72**k * d for k, d in enumerate(delta[t:])) for t in range(len(delta))]
        advantages, old, values = torch.stack(advantages), torch.cat(old), torch.cat(values)
        returns = advantages + values
        advantages = (advantages - advantages.mean()) / advantages.std(correction=0)
        losses, norms = [], []
        for _ in range(epochs):
            ratio = (torch.cat([tiny.stock_log_probs(policy, tokens, 0.7) for tokens in sequences]) - old).exp()
            new = torch.cat([stock_values(critic, tokens) - centre for tokens in sequences])
            clipped = values + (new - values).clamp(-0.05, 0.05)
            loss = torch.max(-advantages * ratio, -advantages * ratio.clamp(0.98, 1.02)).mean()
            loss = loss + 0.5 * 0.5 * torch.max((new - returns) ** 2, (clipped - returns) ** 2).mean()
            adam.zero_grad()
            loss.backward()
            norms.append(torch.cat([p.grad.flatten() for group in groups for p in group["params"]]).norm().item())
            losses.append(loss.item())
            adam.step()
        mean_kl = torch.cat(kl).sum().item() / len(sequences)
        expected = {"score": scores.mean().item(), "kl": mean_kl, "kl_coef": beta, "ratio": 1.0}
        expected |= {"loss": sum(losses) / epochs, "grad_norm": sum(norms) / epochs}
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-4, rel=1e-4)
        beta *= 1 + min(max(mean_kl - 1, -0.2), 0.2) * len(sequences) / 8
    assert {stopped for rollout in rollouts for _, stopped in rollout} == {True, False}
    assert epochs == 1 or row["clip_fraction"] > 0
    trained = tiny.stock_outputs(tiny.stock(kit.model, tmp_path / "run" / "final"), sequences)
    torch.testing.assert_close(trained, tiny.stock_outputs(policy, sequences), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["grpo", "dr_grpo", "rloo"])
def test_group_methods_match_a_literal_implementation(kit, tmp_path, rollouts, kind):
    changes = {"grpo": {"group_size": 4, "advantage": kind, "kl_coef": 0.5}, "lora": None, "model.adapter": kit.sft}
    changes |= {"reward.model": kit.reward, "reference.model": kit.model, "model.chat_template": "none"}
    changes |= {"train.global_batch_size": 8, "train.micro_batch_size": 8, "train.max_steps": 1}
    train(tiny.pipeline("grpo", tmp_path, kit.model, kit.data, changes))

    policy, reference = tiny.stock(kit.model, kit.sft), tiny.stock(kit.model)
    scorer, parameters = tiny.stock(kit.model, kit.reward, scorer=True), trainable(policy, "lora_")
    sequences = [tokens for tokens, _ in rollouts[0]]
    log_probs = [tiny.stock_log_probs(policy, tokens) for tokens in sequences]
    gaps = [
        own - tiny.stock_log_probs(reference, tokens).detach() for own, tokens in zip(log_probs, sequences, strict=True)
    ]
    scores = torch.tensor([stock_score(scorer, tokens) for tokens in sequences])
    rewards = scores - 0.5 * torch.tensor([gap.sum().item() for gap in gaps]) if kind == "rloo" else scores
    loss = 0
    for index, (own, gap) in enumerate(zip(log_probs, gaps, strict=True)):
        group = rewards[index // 4 * 4 :][:4]
        advantage = {
            "grpo": (rewards[index] - group.mean()) / (group.std() + 1e-4),
            "dr_grpo": rewards[index] - group.mean(),
            "rloo": rewards[index] - (group.sum() - rewards[index]) / 3,
        }[kind]
        penalty = 0 if kind == "rloo" else 0.5 * ((-gap).exp() - 1 + gap)
        loss = loss + (-advantage * (own - own.detach()).exp() + penalty).sum()
    loss = loss / (8 * 6 if kind == "dr_grpo" else sum(map(len, gaps)))
    norm = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, parameters)]).norm()
    row = tiny.steps(tmp_path)[0]
    assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), abs=1e-4, rel=1e-4)
    assert [sample["score"] for sample in tiny.samples(tmp_path)] == pytest.approx(scores.tolist(), abs=1e-5)
