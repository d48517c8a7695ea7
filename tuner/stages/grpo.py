"""GRPO (Shao et al., 2024) and its relatives: a response's baseline is the others to the same prompt."""

import math
from itertools import groupby
from statistics import fmean

import torch

from tuner import console
from tuner.data.examples import Example
from tuner.objectives.advantages import group_advantages
from tuner.recipe import kinds
from tuner.runs.phases import phase
from tuner.stages.policy_losses import policy_loss
from tuner.stages.rl import Episode, RlStage, over_updates
from tuner.training.batching import Tally
from tuner.training.schedule import permutation
from tuner.training.stage import Metrics, Setting


class Grpo(RlStage):
    kind = kinds.GRPO

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.grpo = setting.recipe.grpo
        self.loss = policy_loss(self.grpo)

    def train_step(self, step: int, rows: list[Example]) -> Metrics:
        grpo, batch_size = self.grpo, self.recipe.train.global_batch_size or 0
        kl_in_reward = grpo.kl_coef if grpo.advantage == "rloo" else 0.0
        one_update = grpo.update_epochs == 1 and len(rows) * grpo.group_size <= batch_size
        episodes, metrics = self.roll_out(step, rows, grpo.group_size, exact=not one_update or bool(kl_in_reward))
        self._add_advantages(episodes, kl_in_reward)
        episodes = [episode for episode in episodes if episode.scored]
        if not self._can_learn_from(episodes):
            console.warn(f"Step {step} has nothing left to learn from, and changes no weight.")
            return metrics

        updates: list[Metrics] = []
        tally, tokens = Tally(), sum(episode.trained_tokens for episode in self._unmasked(episodes))
        with phase("update"):
            for batch in filter(self._unmasked, self.minibatches(step, episodes, grpo.update_epochs)):
                self.fit_policy(
                    self._unmasked(batch),
                    tally,
                    first=not updates,
                    loss=self.loss,
                    kl_coef=grpo.kl_coef - kl_in_reward,
                    divisor=self._divisor(batch),
                    by_sequence=grpo.averaged_by == "sequence",
                    on_policy=one_update,
                )
                updates.append(self.update(step))
        metrics |= tally.means() | over_updates(updates)
        return metrics | {
            "loss": metrics.get("loss", metrics["policy_loss"]) * tokens / self._divisor(episodes),
            "kl_coef": grpo.kl_coef,
            "reward": metrics["score"] - grpo.kl_coef * metrics.get("kl", 0.0),
        }

    def sample(self, step: int, rows: list[Example], per_prompt: int, first: int = 0) -> tuple[list[Episode], Metrics]:
        """With `grpo.resample`, groups whose scores are all equal make way for fresh prompts (Yu et al., 2025)."""
        episodes, metrics = super().sample(step, rows, per_prompt, first)
        if not step:
            return episodes, metrics
        rounds, samples = [(len(rows), metrics)], self.samples
        for _ in range(self.grpo.resample):
            used, lacking = len(episodes) // per_prompt, len(rows) - sum(map(_is_varied, _in_groups(episodes)))
            if not (fresh := self._fresh_rows(step, used - len(rows), lacking)):
                break
            more, own = super().sample(step, fresh, per_prompt, used)
            episodes, samples, rounds = episodes + more, samples + self.samples, [*rounds, (len(fresh), own)]
        self.samples, groups = samples, _in_groups(episodes)
        equal = {"equal_groups": fmean(not _is_varied(group) for group in groups)}
        if not self.grpo.resample:
            return episodes, metrics | equal
        metrics = _over_rounds(rounds) | self.describe(episodes) | equal | {"resampled": len(groups) - len(rows)}
        return [episode for group in filter(_is_varied, groups) for episode in group], metrics

    def _fresh_rows(self, step: int, used: int, count: int) -> list[Example]:
        """From a shuffle that belongs to this step alone, so the later steps' rows stay and a resume needs no state."""
        examples, own = self.setting.data.train, set(self.setting.schedule.order.indices(step))
        order = permutation(len(examples), self.recipe.seed, "resample", step)[: len(own) + used + count]
        return [examples[index] for index in [int(at) for at in order if at not in own][used : used + count]]

    def _add_advantages(self, episodes: list[Episode], kl_coef: float) -> None:
        rewards = [one.score - kl_coef * one.log_ratios.sum().item() if one.scored else math.nan for one in episodes]
        groups = torch.tensor(rewards, dtype=torch.float64).view(-1, self.grpo.group_size)
        for episode, advantage in zip(episodes, group_advantages(groups, self.grpo.advantage).flatten(), strict=True):
            episode.advantages = torch.full_like(episode.old_log_probs, advantage.item())

    def _unmasked(self, episodes: list[Episode]) -> list[Episode]:
        return [episode for episode in episodes if episode.response.stopped or not self.grpo.mask_truncated]

    def _can_learn_from(self, episodes: list[Episode]) -> bool:
        """Adam's momentum would move the weights even on a gradient of 0. Plain GRPO lets it."""
        if self.grpo.mask_truncated and not self.grpo.kl_coef:
            return any(episode.advantages.any() for episode in self._unmasked(episodes))
        return bool(self._unmasked(episodes))

    def _divisor(self, episodes: list[Episode]) -> int:
        """A truncated response that is masked has no tokens, and still counts as a response, as in TRL."""
        if self.grpo.averaged_by == "token":
            return max(1, sum(episode.trained_tokens for episode in self._unmasked(episodes)))
        responses = max(1, sum(bool(episode.trained_tokens) for episode in episodes))
        return responses * (self.recipe.rollout.max_new_tokens if self.grpo.averaged_by == "constant" else 1)


def _in_groups(episodes: list[Episode]) -> list[list[Episode]]:
    return [list(group) for _, group in groupby(episodes, key=lambda episode: episode.prompt_number)]


def _is_varied(group: list[Episode]) -> bool:
    return len({episode.score for episode in group if episode.scored}) > 1


def _over_rounds(rounds: list[tuple[int, Metrics]]) -> Metrics:
    """Each metric's mean, weighted by the rounds' prompts."""
    names = dict.fromkeys(name for _, metrics in rounds for name in metrics)
    having = {name: [(metrics[name], count) for count, metrics in rounds if name in metrics] for name in names}
    return {name: fmean(*zip(*pairs, strict=True)) for name, pairs in having.items()}
