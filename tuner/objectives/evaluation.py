"""Measures of a group of responses to one prompt."""

import math


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that any of k responses passes, without bias from `samples` of them (Chen et al., 2021, eq. 1)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def reported_ks(samples: int) -> list[int]:
    """The powers of two, and all of them."""
    return sorted({samples, *(2**power for power in range(samples.bit_length()))})
