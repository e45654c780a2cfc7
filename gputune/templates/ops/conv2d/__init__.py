"""Conv2d and its variants."""

from gputune.templates.ops.conv2d.operator import Conv2d

__all__ = ["Conv2d"]
