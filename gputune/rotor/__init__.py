"""Activation checkpoints under a memory budget. docs/checkpoints.md gives the memory model."""
