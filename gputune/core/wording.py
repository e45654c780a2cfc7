"""How times, workloads and configs are written for people."""

from collections.abc import Mapping
from typing import Any

from gputune.core.workload import format_shape


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.{1 if unit == 'µs' else 3}f} {unit}"


def describe_workload(workload: Mapping[str, Any]) -> str:
    if "input" not in workload:
        return str(workload["op"])
    words = [workload["op"], format_shape(workload["input"]), format_shape(workload["weight"])]
    for key, letter, usual in (("stride", "s", 1), ("padding", "p", 0), ("dilation", "d", 1)):
        values = workload.get(key, [usual])
        if set(values) != {usual}:
            words.append(letter + format_shape(values if len(set(values)) > 1 else values[:1]))
    words += [f"g{workload['groups']}"] if workload.get("groups", 1) > 1 else []
    words += [
        workload[key] for key, usual in (("layout", "NCHW"), ("dtype", "float32")) if workload.get(key, usual) != usual
    ]
    fused = [key for key in ("bias", "residual") if workload.get(key)] + [workload["activation"]] * bool(
        workload["activation"]
    )
    return " ".join(words + (["+" + "+".join(fused)] if fused else []))


def describe_config(config: Mapping[str, Any] | None) -> str:
    """In brief. The JSON output has all of it."""
    if config is None:
        return "-"
    if {"variant", "block_m", "block_n", "block_k", "split_k"} <= config.keys():
        split = f" split {config['split_k']}" if config["split_k"] != 1 else ""
        return f"{config['variant']} {config['block_m']}x{config['block_n']}x{config['block_k']}{split}"
    return str(config.get("variant") or " ".join(f"{knob}={value}" for knob, value in config.items()))


def printable(text: str) -> str:
    """Without control characters, which a terminal would obey and a log would split on."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
