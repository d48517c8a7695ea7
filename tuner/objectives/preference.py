"""Losses over preferences. Each takes one value per row and returns one loss per row."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def bradley_terry(margin: Tensor, smoothing: float = 0.0) -> Tensor:
    """The negative log-likelihood that chosen beats rejected, when a share `smoothing` of labels is flipped."""
    return -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)


def robust(margin: Tensor, smoothing: float) -> Tensor:
    """An unbiased estimate of the loss on clean labels (Chowdhury et al., 2024)."""
    return (-(1 - smoothing) * logsigmoid(margin) + smoothing * logsigmoid(-margin)) / (1 - 2 * smoothing)


def hinge(margin: Tensor) -> Tensor:
    return torch.relu(1 - margin)


def ipo(mean_log_ratio_gap: Tensor, beta: float) -> Tensor:
    """Regress the gap in per-token log-ratios to 1 / 2 beta (Azar et al., 2023)."""
    return (mean_log_ratio_gap - 1 / (2 * beta)) ** 2


def log_odds(mean_log_prob: Tensor) -> Tensor:
    """log p / (1 - p), which ORPO compares (Hong et al., 2024). The clamp keeps a certain answer finite."""
    return mean_log_prob - torch.log(-torch.expm1(mean_log_prob.clamp(max=-1e-7)))


def kto(log_ratio: Tensor, desirable: Tensor, kl: float, beta: float) -> Tensor:
    """Push good answers' log-ratios above the step's KL and bad ones' below it (Ethayarajh et al., 2024)."""
    gain = torch.where(desirable, log_ratio - kl, kl - log_ratio)
    return 1 - torch.sigmoid(beta * gain)
