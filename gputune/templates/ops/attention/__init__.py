"""Attention and its variants."""

from gputune.templates.ops.attention.operator import Attention

__all__ = ["Attention"]
