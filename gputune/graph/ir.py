"""The graph that both ONNX and PyTorch are translated to. A size in it is a number, or a symbolic expression."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gputune.core.dtype import PRECISIONS
from gputune.core.errors import InputError, one_of
from gputune.core.quantization import GROUP, checked_format
from gputune.core.shapes import Shape
from gputune.core.symbols import Scope
from gputune.core.workload import Array, Workload
from gputune.templates.ops.dense import Dense

MAX_REPEATED_ELEMENTS = 2**28
MAX_KNOWN_ELEMENTS = 2**27


class Value(NamedTuple):
    shape: Shape | None = None  # None where it is unknown
    dtype: str | None = None


class Weight(NamedTuple):
    """A value that follows from a module's parameters and buffers alone, which may change between calls."""

    key: Hashable  # the same wherever it is the same function of the same tensors
    read: Callable[[], Array]


def precisions_of(precision: str | None) -> dict[str, str]:
    """A user's choice, for all the products."""
    one_of("precision", precision, PRECISIONS)
    return dict.fromkeys(("Conv2d", "Dense", "MatMul"), precision) if precision else {}


class WeightFormat(NamedTuple):
    bits: int
    group: int

    @classmethod
    def checked(cls, bits: int | None, group: int | None) -> "WeightFormat | None":
        if bits is None and group not in (None, GROUP):
            raise InputError("group is for quantized weights; give weight_bits too")
        return None if bits is None else cls(*checked_format(bits, GROUP if group is None else group))

    def applied(self, dense: Dense) -> Dense:
        return replace(dense, precision=None, weight_bits=self.bits, group=self.group)


@dataclass(eq=False)
class Node:
    """Operators have their ONNX names, with these additions and changes:

    Conv2d (x, OIHW weight, bias), with the keywords of the workload as attributes; Dense (x, [N, K] weight, bias), or
    with a WeightFormat as its `format`, (x, codes, bias, scales);
    Add and Mul with two inputs and NumPy's broadcasting; Activation, with the attribute `function`;
    Attention (q, k, v, mask), on 4 axes, with `causal` and `scale`; Rsqrt; Sizes, whose `sizes` are its
    numbers; CacheWrite (cache, rows, start), which writes the rows into the cache, an input that nothing else reads,
    from `start` on along `axis`. Settings, such as a Slice's starts, are attributes and never inputs.
    Require (x, condition) gives x, and reports its `failure` where the condition is false. Order gives the places of
    the `k` smallest, or `largest`, along the last axis. ScatterRows (rows, places, updates) has ONNX's `reduction`.
    Suppression and Recurrence are the kernels of those names in templates/procedures.
    An Add's `host` is an input that must not be rounded first: the layer that gives it takes the other as its residual.
    """

    op: str
    name: str
    inputs: list[str]  # "" for one that is left out
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    note: str = ""  # why gputune cannot run it
    # Where the node is one tuned operator, with nothing to fuse. Its inputs are the workload's.
    workload: Workload | None = None


@dataclass
class Graph:
    scope: Scope = field(default_factory=Scope)
    nodes: list[Node] = field(default_factory=list)  # in an order in which they can run
    values: dict[str, Value] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)  # NumPy arrays
    weights: dict[str, Weight] = field(default_factory=dict)
    is_frozen: bool = False  # its weights stay as they are, like constants
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    # For the number of an output that is padded: that axis, and the number of the output which holds its real length.
    counted: dict[int, tuple[int, int]] = field(default_factory=dict)
    precisions: dict[str, str] = field(default_factory=dict)  # that float32 layers may use, by their operator
    quantization: WeightFormat | None = None  # for the dense layers' weights
    # For a value that fusion has made up, the nodes that give it where its layer does not run.
    recipes: dict[str, list[Node]] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # for a value of the model's, its name here if that differs

    @cached_property
    def _readers(self) -> dict[str, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for name in node.inputs:
                readers[name].append(node)
        return readers

    @cached_property
    def _producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def positions(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.nodes)}

    @cached_property
    def _outputs(self) -> set[str]:
        return set(self.outputs)

    @cached_property
    def cache_writes(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "CacheWrite"]

    def is_weight(self, value: str) -> bool:
        """Whether it depends on no input."""
        return value in self.constants or value in self.weights

    def is_constant(self, value: str) -> bool:
        """Whether a Plan may keep a copy of it."""
        return value in self.constants or (self.is_frozen and value in self.weights)

    def array(self, value: str) -> Array:
        array: Array = self.constants[value] if value in self.constants else self.weights[value].read()
        require_storable(value, array)
        return array

    def numbers(self, value: str) -> Array:
        return np.asarray(self.array(value), np.float64)

    def key(self, value: str) -> Hashable:
        return self.weights[value].key if value in self.weights else content_key(self.constants[value])

    def known(self, value: str) -> Array | None:
        """A constant's numbers, if they are few enough to look at. No rule may look at a weight's."""
        is_number = (self.values[value].dtype or "").startswith(("bool", "int", "uint", "float", "bfloat"))
        is_small = value in self.constants and self.constants[value].size <= MAX_KNOWN_ELEMENTS
        return self.numbers(value) if is_number and is_small else None

    def scalar(self, value: str) -> float:
        """NaN unless it is one known number."""
        numbers = self.known(value) if set(self.shape(value)) <= {1} else None
        return math.nan if numbers is None else float(numbers.item())

    def shape(self, value: str) -> Shape:
        return self.values[value].shape or ()

    def producer(self, value: str, *ops: str) -> Node | None:
        """If it is one of these operators, where some are given, and the reader found nothing odd in it."""
        node = self._producers.get(value)
        return node if node and not node.note and (not ops or node.op in ops) else None

    def is_read(self, value: str) -> bool:
        return value in self._outputs or bool(self._readers[value])

    def only_read_by(self, value: str, nodes: Sequence[Node]) -> bool:
        return value not in self._outputs and all(reader in nodes for reader in self._readers[value])

    def is_closed(self, nodes: Sequence[Node]) -> bool:
        """Whether nothing else needs what they compute, except for the last one's result."""
        return all(self.only_read_by(name, nodes) for node in nodes[:-1] for name in node.outputs if name)

    def all_readers(self, value: str) -> list[Node]:
        return self._readers[value]

    def readers(self, value: str) -> list[Node]:
        """Nothing for an output of the network, which cannot be fused away."""
        return [] if value in self._outputs else self._readers[value]

    def sole_reader(self, value: str) -> Node | None:
        readers = self.readers(value)
        return readers[0] if len(readers) == 1 else None


def content_key(array: Array) -> Hashable:
    return array.shape, array.dtype, hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view("uint8").data).digest()


def require_storable(name: str, value: Any) -> None:
    """A constant that repeats a few numbers takes no memory until it is written out."""
    if isinstance(value, np.ndarray) and 0 in value.strides and value.size > MAX_REPEATED_ELEMENTS:
        raise InputError(
            f"constant {name!r} repeats its values to {list(value.shape)}, past the limit of 2^28 elements"
        )


def other_input(node: Node, value: str) -> str:
    """Of a node with two."""
    return node.inputs[node.inputs[0] == value]
