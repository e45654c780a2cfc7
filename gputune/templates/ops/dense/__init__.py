"""Dense and its variants."""

from gputune.templates.ops.dense.operator import Dense
from gputune.templates.ops.dense.projection import Projection

__all__ = ["Dense", "Projection"]
