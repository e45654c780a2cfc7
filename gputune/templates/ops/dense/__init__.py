"""Dense and its variants."""

from gputune.templates.ops.dense.operator import Dense

__all__ = ["Dense"]
