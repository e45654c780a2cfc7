"""The kernels that `doctor --kernels` runs: each variant in each type and form, in configs that reach its parts."""

import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gputune.core.analytic import register_cap
from gputune.core.dtype import DTYPES, OPERAND_TYPES
from gputune.core.ranges import Range
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.core.workload import Workload
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.ops.attention import Attention
from gputune.templates.ops.broadcast_add import BroadcastAdd
from gputune.templates.ops.conv2d import Conv2d
from gputune.templates.ops.dense import Dense, Projection
from gputune.templates.ops.group_norm import GroupNorm
from gputune.templates.ops.matmul import Matmul
from gputune.templates.ops.norm import Norm
from gputune.templates.ops.pool2d import Pool2d
from gputune.templates.variant import Variant, knobs_of

TYPES = (*DTYPES, *OPERAND_TYPES)
DRAWS = 24  # of which the config that reaches most is kept
FEW_VALUES = 4

Part = tuple[str, Any]


@dataclass(frozen=True)
class Specimen:
    operator: BuiltInKernel
    config: Config

    @property
    def labels(self) -> tuple[str, str, str]:
        """Its operator, variant and type."""
        return self.operator.workload.op, self.config["variant"], self.operator.workload.operand_type.name


def _layers(dtype: str, precision: str | None) -> Iterator[Workload]:
    """Sizes that fill no tile. Some are multiples of 8 all the same, for the wide accesses."""
    given: dict[str, Any] = {"dtype": dtype, "precision": precision}
    yield Dense((131, 264), (72, 264), bias=True, residual=True, activation="relu", **given)
    yield Dense((520, 40), (520, 40), **given)  # more tiles than SMs
    yield Dense((Range(1, 13), 257), (67, 257), bias=True, activation="gelu", **given)
    yield Dense((3, 200), (2 * 37, 200), bias=True, activation="silu", gated=True, **given)
    yield Conv2d((3, 24, 7, 7), (40, 24, 3, 3), padding=1, bias=True, residual=True, activation="relu", **given)
    yield Conv2d((Range(1, 3), 3, 13, 11), (21, 3, 3, 3), padding=(0, 1, 2, 1), activation="relu6", **given)
    yield Conv2d((2, 19, 17, 3), (7, 7, 3, 24), stride=2, padding=3, layout="NHWC", bias=True, **given)
    yield Conv2d((2, 9, 7, 16), (3, 3, 16, 24), padding=1, layout="NHWC", activation="gelu_tanh", **given)
    yield Conv2d((2, 72, 6, 12), (56, 72, 1, 1), bias=True, residual=True, **given)
    yield Conv2d((2, 5, 13, 16), (5, 1, 3, 3), stride=2, padding=1, groups=5, bias=True, **given)
    yield Conv2d((1, Range(3, 9), Range(2, 7), 16), (3, 3, 16, 24), stride=2, padding=1, layout="NHWC", **given)
    yield Conv2d((Range(1, 3), Range(5, 9), 7, 24), (5, 5, 1, 24), padding=2, groups=24, layout="NHWC", **given)
    yield Matmul((3, 67, 136), (3, 136, 40), **given)
    yield Matmul((2, Range(1, 35), 31), (31, 13), **given)
    if precision:
        return
    yield Dense((7, 264), (37, 264), dtype, weight_bits=4, group=32)
    yield Dense((Range(1, 5), 200), (24, 200), dtype, bias=True, gated=True, weight_bits=8, group=24)
    step: dict[str, Any] = {"weight_parts": (48, 24, 24), "cache_shape": (2, Range(2, 9), 12), "rotates": True}
    yield Projection((3, 264), (96, 264), dtype, bias=True, eps=1e-5, **step)
    yield Projection((2, 72), (74, 72), dtype, activation="silu", gated=True, weight_bits=4, weight_parts=(37, 37))
    yield BroadcastAdd((3, 7, 40), (7, 1), dtype, "relu")
    yield BroadcastAdd((Range(1, 9), 5, 24), (24,), dtype)
    yield Pool2d((2, 5, 13, 16), 3, 2, 1, dtype=dtype)
    yield Pool2d((Range(1, 3), 7, 7, 24), kind="average", layout="NHWC", dtype=dtype)
    yield Attention((1, 2, 67, 40), (1, 2, 67, 40), causal=True, dtype=dtype, layout="joined")
    yield Attention((2, 4, 3, 64), (2, 2, 130, 64), mask=(2, 1, 3, 130), dtype=dtype, layout="rows", merged=True)
    yield Attention((1, 2, Range(1, 4), 22), (1, 1, Range(1, 70), 22), dtype=dtype)
    yield Attention((1, 2, 1, 16), (1, 1, 130, 16), mask=(130,), dtype=dtype, reads_length=True)
    yield Norm((37, 776), "layer", dtype, residual=True)
    yield Norm((Range(1, 5), 2056), "rms", dtype)
    yield Norm((3, 131), "softmax", dtype)
    yield GroupNorm((2, 12, 9, 14), 3, dtype, activation="silu")
    yield GroupNorm((1, Range(1, 70), 40), 4, dtype, layout="NHWC")


def specimens(target: Target, words: Sequence[str] = ()) -> list[Specimen]:
    """Those whose operator, variant and type include all the words. The same target always gets the same ones."""
    groups: dict[tuple[str, str, str], list[BuiltInKernel]] = {}
    for types in (*((dtype, None) for dtype in DTYPES), *(("float32", name) for name in OPERAND_TYPES)):
        for workload in _layers(*types):
            operator = BuiltInKernel(workload, target)
            dominant = [name for name, variant in operator.variants.items() if variant.dominates()]
            for name in dominant or operator.variants:
                groups.setdefault((workload.op, name, workload.operand_type.name), []).append(operator)
    return [
        specimen
        for labels, operators in sorted(groups.items())
        if set(words) <= set(labels)
        for specimen in _covering(operators, labels[1], random.Random(str(labels)))
    ]


def _covering(operators: Sequence[BuiltInKernel], name: str, rng: random.Random) -> Iterator[Specimen]:
    """A config for each layer, and then more for each until they reach nothing new."""
    reached: set[Part] = set()
    waiting = deque((operator, True) for operator in operators)
    while waiting:
        operator, is_first = waiting.popleft()
        variant, knobs = operator.variants[name], operator.variants[name].knobs()
        # There may be none, where the variant needs more shared memory than this GPU has.
        config = max(_draws(variant, reached, rng), key=lambda each: len(_parts(knobs, each) - reached), default={})
        if config and (is_first or not _parts(knobs, config) <= reached):
            reached |= _parts(knobs, config)
            waiting.append((operator, False))
            yield Specimen(operator, {"variant": name} | variant.brief(config))


def _parts(knobs: Mapping[str, Sequence[Any]], config: Config) -> set[Part]:
    """A knob with few values chooses among pieces of code. One with many is a size, or a split that is on or off."""
    return {
        (knob, value if len(knobs[knob]) <= FEW_VALUES else value == knobs[knob][0]) for knob, value in config.items()
    }


def _draws(variant: Variant, reached: set[Part], rng: random.Random) -> Iterator[Config]:
    """Valid configs that fit their registers, knob by knob, with a leaning towards what has not been reached."""
    knobs, left = variant.knobs(), DRAWS
    rules = [(rule, knobs_of(rule, knobs)) for rule in variant.rules()]
    due = {knob: [each for each in rules if max(each[1], key=list(knobs).index) == knob] for knob in knobs}
    for _ in range(100 * DRAWS):
        config: Config = {}
        for knob, values in knobs.items():
            for value in sorted(values, key=lambda v: rng.random() + 0.7 * (_parts(knobs, {knob: v}) <= reached)):
                config[knob] = value
                if all(rule(*(config[name] for name in names)) for rule, names in due[knob]):
                    break
            else:
                break
        else:
            if all(work.registers <= register_cap(work.threads) for work in variant.work(config)):
                yield config
                if not (left := left - 1):
                    return
