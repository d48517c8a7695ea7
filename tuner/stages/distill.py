"""On-policy distillation: the student samples, and learns what the teacher would say at each of its tokens."""

import torch
from torch import Tensor

from tuner.data.examples import Example
from tuner.models.roles import Role
from tuner.objectives.distillation import reverse_kl
from tuner.recipe import kinds
from tuner.runs.phases import phase
from tuner.stages.rl import Episode, RlStage, joined, over_updates
from tuner.training.batching import MicroBatch, Tally
from tuner.training.stage import Metrics, Setting


class Distill(RlStage):
    kind = kinds.DISTILL
    metrics = ("teacher_kl", "response_length", "stop_rate")
    step_metrics = ("loss",)

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.teacher = setting.models["teacher"]

    def train_step(self, step: int, rows: list[Example]) -> Metrics:
        episodes, metrics = self.roll_out(step, rows, per_prompt=1, exact=False)
        tally, updates = Tally(), []
        with phase("update"):
            for batch in self.minibatches(step, episodes, epochs=1):
                self._fit(batch, tally)
                updates.append(self.update(step))
        return metrics | tally.means() | over_updates(updates)

    def evaluate(self, rows: list[Example]) -> Metrics:
        episodes, metrics = self.roll_out(0, rows, self.recipe.rollout.eval_samples, exact=False)
        with phase("scoring"):
            self._fit(episodes, tally := Tally())
        return metrics | tally.means()

    def _fit(self, episodes: list[Episode], tally: Tally) -> None:
        tokens = max(1, sum(episode.trained_tokens for episode in episodes))
        for part in self.micro_batches(episodes):
            kl, own = teacher_kl(self.policy, self.teacher, part, self.recipe.rollout.temperature), part.pick(episodes)
            losses = kl if own[0].weights is None else kl * joined(own, "weights")
            self.learn(self.policy, part, losses.sum() / tokens)
            tally.add(part, loss=losses, teacher_kl=kl)


def teacher_kl(student: Role, teacher: Role, part: MicroBatch, temperature: float) -> Tensor:
    """At each target. The teacher goes first, since the student's backward pass must follow its own forward pass."""

    def logits(role: Role) -> Tensor:
        batch = role.batch(part.sequences)
        return role(batch.inputs, batch.before_targets())["logits"] / temperature

    with torch.no_grad():
        taught = logits(teacher)
    return reverse_kl(logits(student), taught)
