"""The class behind a recipe's `stage`, and the names that `tuner.stages` offers."""

from tuner import user_code
from tuner.data.examples import Example, Tokens
from tuner.recipe.kinds import KINDS, Kind
from tuner.stages.distill import Distill
from tuner.stages.dpo import Dpo
from tuner.stages.grpo import Grpo
from tuner.stages.kto import Kto
from tuner.stages.ppo import Ppo
from tuner.stages.reward import RewardModelling
from tuner.stages.rl import Episode, RlStage
from tuner.stages.sft import Sft
from tuner.training.batching import Tally
from tuner.training.stage import Metrics, OneUpdateStage, Setting, Stage

__all__ = ["Distill", "Dpo", "Episode", "Example", "Grpo", "Kind", "Kto", "Metrics", "OneUpdateStage", "Ppo"]
__all__ += ["RewardModelling", "RlStage", "Setting", "Sft", "Stage", "Tally", "Tokens"]

STAGES: dict[str, type[Stage]] = {name: user_code.load(kind.implementation, "stage") for name, kind in KINDS.items()}


def stage_class(stage: str) -> type[Stage]:
    return STAGES.get(stage) or user_code.load(stage, "stage")
