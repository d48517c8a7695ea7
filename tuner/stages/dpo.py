"""Direct preference optimisation, and its relatives that need no reference."""

from torch import Tensor

from tuner.data.examples import Example
from tuner.objectives import preference
from tuner.stages.reference import ReferenceLogProbs
from tuner.training.batching import Rows, Tally
from tuner.training.stage import Metrics, OneUpdateStage, Setting

TIE = 1e-4  # a margin below this is rounding, and must not count as right on one layout and wrong on another


def _pairs(rows: list[Example]) -> Rows:
    return [row.sequences for row in rows]


class Dpo(OneUpdateStage):
    metrics = ("loss", "accuracy", "margin", "chosen_reward", "rejected_reward", "sft_loss")

    def __init__(self, setting: Setting) -> None:
        # First, so that a precomputed reference is gone before the policy loads.
        self.reference = ReferenceLogProbs(setting, _pairs) if "reference" in setting.models.cast.roles else None
        super().__init__(setting)

    def run(self, rows: list[Example]) -> Metrics:
        dpo = self.recipe.dpo
        sft_coef = dpo.sft_coef + (dpo.loss == "orpo")
        chosen_targets = sum(row.sequences[0].target_count for row in rows)
        reference = self.reference(_pairs(rows)) if self.reference else [[0.0, 0.0]] * len(rows)
        tally = Tally()
        for part in self.batcher.passes(_pairs(rows)):
            per_token = self.policy.log_probs(part.sequences)
            log_probs = part.sums(per_token).view(-1, 2)
            lengths = log_probs.new_tensor([sequence.target_count for sequence in part.sequences]).view(-1, 2)
            losses, rewards = self._losses(log_probs - log_probs.new_tensor(part.pick(reference)), lengths)
            loss = losses.sum() / len(rows) - sft_coef * log_probs[:, 0].sum() / chosen_targets
            self.learn(self.policy, part, loss)
            margin = _gap(rewards)
            tally.add(part, loss=losses, accuracy=margin > TIE, margin=margin)
            tally.add(part, chosen_reward=rewards[:, 0], rejected_reward=rewards[:, 1])
            for chosen in part.split(per_token)[::2]:
                tally.add(part, sft_loss=-chosen)
        metrics = tally.means()
        metrics["loss"] += sft_coef * metrics["sft_loss"]
        return metrics

    def _losses(self, log_ratios: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return each pair's loss and its two implicit rewards. The inputs are [pairs, chosen and rejected]."""
        dpo = self.recipe.dpo
        means = log_ratios / lengths
        rewards = dpo.beta * (means if dpo.loss in ("simpo", "orpo") else log_ratios)
        match dpo.loss:
            case "sigmoid":
                losses = preference.bradley_terry(_gap(rewards), dpo.label_smoothing)
            case "robust":
                losses = preference.robust(_gap(rewards), dpo.label_smoothing)
            case "hinge":
                losses = preference.hinge(_gap(rewards))
            case "ipo":
                losses = preference.ipo(_gap(means), dpo.beta)
            case "simpo":
                losses = preference.bradley_terry(_gap(rewards) - dpo.simpo_gamma, dpo.label_smoothing)
            case "orpo":
                losses = dpo.beta * preference.bradley_terry(_gap(preference.log_odds(means)))
        return losses, rewards


def _gap(pairs: Tensor) -> Tensor:
    return pairs[:, 0] - pairs[:, 1]
