"""Counts the cycles of a V100's SM from a cubin's scheduling bits. docs/cycle-model.md says how far to trust it."""
