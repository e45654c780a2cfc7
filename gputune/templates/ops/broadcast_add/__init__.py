"""BroadcastAdd and its variants."""

from gputune.templates.ops.broadcast_add.operator import BroadcastAdd

__all__ = ["BroadcastAdd"]
