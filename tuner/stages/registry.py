"""The adapter for each kind of stage."""

from tuner.stages.dpo import Dpo
from tuner.stages.grpo import Grpo
from tuner.stages.kto import Kto
from tuner.stages.ppo import Ppo
from tuner.stages.reward import RewardModelling
from tuner.stages.sft import Sft
from tuner.training.stage import Stage

STAGES: dict[str, type[Stage]] = {
    "sft": Sft,
    "reward": RewardModelling,
    "dpo": Dpo,
    "kto": Kto,
    "ppo": Ppo,
    "grpo": Grpo,
}
