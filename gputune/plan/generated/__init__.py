"""Kernels that are written for the operators between a network's layers, one for each chain of them."""

from gputune.plan.generated import moves, pointwise, reductions, resize, sampling, sorting, windows  # noqa: F401 (they register)
from gputune.plan.generated.operator import OPERATORS
from gputune.plan.generated.procedures import PROCEDURES

__all__ = ["OPERATORS", "PROCEDURES"]
