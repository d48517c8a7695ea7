"""What PPO and GRPO share: sample, score, and a clipped policy update."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from tuner.data.examples import Example, Tokens
from tuner.distributed import world
from tuner.errors import StepError
from tuner.models.roles import Role
from tuner.objectives.evaluation import pass_at_k, reported_ks
from tuner.objectives.policy import clipped_policy_loss, importance_weights, kl_k3, ratio
from tuner.recipe import kinds
from tuner.rollout.modes import open_generator
from tuner.rollout.sampler import Response, requests_for
from tuner.runs.phases import phase
from tuner.stages import agreement
from tuner.stages.reward_functions import Completion
from tuner.stages.scoring import Scorer
from tuner.training.batching import MicroBatch, Tally
from tuner.training.schedule import permutation
from tuner.training.stage import Metrics, Setting, Stage


@dataclass
class Episode:
    """One response. Every rank holds all of a rollout's episodes. Each tensor is fp32, [response tokens]."""

    prompt_number: int
    response: Response
    tokens: Tokens
    score: float = 0.0
    old_log_probs: Tensor = field(default_factory=Tensor)
    reference_log_probs: Tensor = field(default_factory=Tensor)
    advantages: Tensor = field(default_factory=Tensor)
    rewards: Tensor = field(default_factory=Tensor)  # these three are PPO's
    values: Tensor = field(default_factory=Tensor)
    returns: Tensor = field(default_factory=Tensor)
    scored: bool = True  # False if every reward function gave None; such a response teaches nothing
    sampler_log_probs: Tensor = field(init=False)
    weights: Tensor | None = None  # of `rollout.correction`; 0 for a masked token

    def __post_init__(self) -> None:
        self.sampler_log_probs = torch.tensor(self.response.log_probs)

    @property
    def trained_tokens(self) -> int:
        return len(self.response.ids) if self.weights is None else int(self.weights.count_nonzero())

    @property
    def log_ratios(self) -> Tensor:
        return self.old_log_probs - self.reference_log_probs


def joined(episodes: list[Episode], name: str) -> Tensor:
    """Concatenate one field of several episodes: [their response tokens], as a role's output is."""
    return torch.cat([getattr(episode, name) for episode in episodes]).to(world.device())


class RlStage(Stage):
    kind = kinds.Kind(rows="prompts", roles=("reference", "reward"))
    metrics = ("score", "kl", "response_length", "stop_rate")
    step_metrics: ClassVar[tuple[str, ...]] = ("loss", "reward", "policy_loss", "entropy")
    missing_stop_penalty = 0.0

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.reference = setting.models.get("reference")
        self.scorer = Scorer(setting)
        self._vocabulary = setting.models.placement.sampled_vocabulary(len(setting.chat.tokenizer))
        self.generator = open_generator(self.policy, self.recipe, setting.chat, self._vocabulary)

    def close(self) -> None:
        self.generator.close()

    def evaluate(self, rows: list[Example]) -> Metrics:
        """The responses come from the same random streams each time."""
        count, least = self.recipe.rollout.eval_samples, self.recipe.reward.pass_score
        episodes, metrics = self.roll_out(0, rows, count)
        passed = np.reshape([one.scored and one.score >= least for one in episodes], (-1, count)).sum(axis=1)
        ks = reported_ks(count) if count > 1 else []
        return metrics | {f"pass@{k}": fmean(pass_at_k(count, int(own), k) for own in passed) for k in ks}

    def roll_out(
        self, step: int, rows: list[Example], per_prompt: int, exact: bool = True
    ) -> tuple[list[Episode], Metrics]:
        """Sample `per_prompt` responses to each row, score them, and add the old and the reference log-probs.

        In half precision, `exact` recomputes the old log-probs with a training pass. Otherwise they are the sampler's,
        unless the recipe checks or corrects those.
        """
        prompts = [row.sequences[0].ids for row in rows]
        temperature = (not step and self.recipe.rollout.eval_temperature) or self.recipe.rollout.temperature
        requests = requests_for(prompts, self.recipe.seed, self._vocabulary, step, per_prompt, temperature)
        with phase("rollout"):
            responses = self.generator.generate(requests)
        episodes = [
            Episode(index // per_prompt, response, Tokens.answer(request.prompt, response.ids))
            for index, (request, response) in enumerate(zip(requests, responses, strict=True))
        ]
        with phase("scoring"):
            self._add_log_probs(episodes, exact, temperature)
            metrics = self._score(step, rows, episodes) | (self._correct(episodes) if step else {})
        if self.reference:
            metrics["kl"] = fmean(episode.log_ratios.sum().item() for episode in episodes)
        return episodes, metrics | {
            "response_length": fmean(len(response.ids) for response in responses),
            "stop_rate": fmean(response.stopped for response in responses),
            "tokens": sum(len(episode.tokens.ids) for episode in episodes),
        }

    def minibatches(self, step: int, episodes: list[Episode], epochs: int) -> list[list[Episode]]:
        """The episodes of each update, reshuffled for each epoch."""
        count = math.ceil(len(episodes) / (self.recipe.train.global_batch_size or len(episodes)))
        orders = [permutation(len(episodes), self.recipe.seed, "updates", step, epoch) for epoch in range(epochs)]
        return [[episodes[i] for i in sorted(part)] for order in orders for part in np.array_split(order, count)]

    def micro_batches(self, episodes: list[Episode]) -> Iterator[MicroBatch]:
        return self.batcher.micro_batches([[episode.tokens] for episode in episodes], _groups(episodes))

    passes = micro_batches

    def per_token(self, episodes: list[Episode], role: Role, temperature: float | None = None) -> list[Tensor]:
        """A role's log-probs, or a critic's values, for each episode and on every rank."""
        sequences, temperature = [one.tokens for one in episodes], temperature or self.recipe.rollout.temperature
        return agreement.per_token(role, self.batcher, sequences, temperature, _groups(episodes))

    def fit_policy(
        self,
        episodes: list[Episode],
        tally: Tally,
        *,
        first: bool,
        clip_range: float,
        dual_clip: float | None = None,
        kl_coef: float = 0.0,
        divisor: int | None = None,
        on_policy: bool = False,
    ) -> None:
        """Add the gradient of the clipped loss, summed over tokens and divided by their count or by `divisor`.

        `on_policy` takes the old log-probs from this very pass, which is right if the rollout has one update.
        """
        trained = max(1, sum(episode.trained_tokens for episode in episodes))
        all_per_trained = sum(len(episode.response.ids) for episode in episodes) / trained
        for part in self.micro_batches(episodes):
            own, batch = part.pick(episodes), self.policy.batch(part.sequences)
            output = self.policy.predict(batch, self.recipe.rollout.temperature, entropy=True)
            log_probs = output["log_probs"]
            old = log_probs.detach() if on_policy else joined(own, "old_log_probs")
            ratios = ratio(log_probs, old)
            losses, clipped = clipped_policy_loss(ratios, joined(own, "advantages"), clip_range, dual_clip)
            weights = torch.ones_like(losses) if own[0].weights is None else joined(own, "weights")
            losses = losses * weights
            if kl_coef:
                losses = losses + kl_coef * kl_k3(log_probs, joined(own, "reference_log_probs")) * (weights > 0)
            self.learn(self.policy, part, losses.sum() / (divisor or trained))
            tally.add(part, policy_loss=losses * all_per_trained, clip_fraction=clipped, entropy=output["entropy"])
            tally.add(part, approx_kl=kl_k3(old, log_probs))
            if first:
                tally.add(part, ratio=ratios, sampler_kl=kl_k3(joined(own, "sampler_log_probs"), log_probs))

    def _score(self, step: int, rows: list[Example], episodes: list[Episode]) -> Metrics:
        chat = self.setting.chat
        completions = [Completion(rows[e.prompt_number], e.response.ids, chat.decode(e.response.ids)) for e in episodes]
        scores, metrics = self.scorer(completions, step)
        self.samples = []
        for index, (episode, completion, score) in enumerate(zip(episodes, completions, scores, strict=True)):
            if score is not None and not math.isfinite(score):
                raise StepError(
                    f"reward.model gave {score} for the row at {completion.example.origin}. Try reward.dtype=fp32."
                )
            episode.scored = score is not None
            episode.score = (score or 0.0) - (0.0 if episode.response.stopped else self.missing_stop_penalty)
            prompt = chat.decode(completion.example.sequences[0].ids)
            sample = {"prompt": prompt, "response": completion.text, "score": episode.score if episode.scored else None}
            sample |= {"length": len(completion.ids), "stopped": episode.response.stopped}
            own = {f"score/{name}": values[index] for name, values in self.scorer.parts.items()}
            self.samples.append(sample | own | {"origin": completion.example.origin})
        known = [episode.score for episode in episodes if episode.scored]
        unscored = {"unscored": len(episodes) - len(known)} if self.recipe.reward.functions else {}
        return {"score": fmean(known) if known else math.nan} | unscored | metrics

    def _add_log_probs(self, episodes: list[Episode], exact: bool, temperature: float) -> None:
        rollout, drawn_at = self.recipe.rollout, self.generator.log_prob_temperature(temperature)
        old = sampled = [episode.sampler_log_probs for episode in episodes]
        # Only in fp32 does the built-in sampler agree with a training pass.
        if (exact and self.recipe.model.dtype != "fp32") or rollout.correction or rollout.max_sampler_kl:
            old = like = self.per_token(episodes, self.policy, temperature)
            if drawn_at != temperature:
                like = self.per_token(episodes, self.policy, drawn_at)
            agreement.require_agreement(self.recipe, sampled, like, self.policy.engine.steps)
            if like is not old:  # an error in a logit grows as the temperature falls
                scale = drawn_at / temperature
                sampled = [own + scale * (theirs - ours) for own, theirs, ours in zip(old, sampled, like, strict=True)]
        reference = self.per_token(episodes, self.reference, temperature) if self.reference else old
        for episode, *values in zip(episodes, sampled, old, reference, strict=True):
            episode.sampler_log_probs, episode.old_log_probs, episode.reference_log_probs = values

    def _correct(self, episodes: list[Episode]) -> Metrics:
        if (correction := self.recipe.rollout.correction) is None:
            return {}
        over = []
        for episode in episodes:
            episode.weights, own = importance_weights(
                episode.old_log_probs, episode.sampler_log_probs, correction.level, correction.mode, correction.cap
            )
            over.append(own)
        return {"correction_clipped": torch.cat(over).double().mean().item()}


def over_updates(updates: list[Metrics]) -> Metrics:
    """Merge the metrics of a rollout's updates. `grad_norm` is a mean, `skipped` a count, and the rest are the last."""
    norms = [update["grad_norm"] for update in updates if not update.get("skipped")]
    skipped = {"skipped": sum(update["skipped"] for update in updates)} if "skipped" in updates[-1] else {}
    return updates[-1] | {"grad_norm": fmean(norms) if norms else math.nan} | skipped


def _groups(episodes: list[Episode]) -> list[int]:
    return [episode.prompt_number for episode in episodes]
