"""One fused layer as a step of a PyTorch graph, which calls its kernel through the operator gputune::kernel."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from gputune.backend.tensors import as_tensor
from gputune.core.shapes import Shape
from gputune.core.workload import Workload
from gputune.graph.ir import Graph
from gputune.graph.layer import Layer
from gputune.graph.operand import Change
from gputune.integrations.formulas import Lengths, fill, lengths_in
from gputune.library.call import BoundKernel, Program
from gputune.plan.planner import content_key
from gputune.templates.ops import workload_from_dict

KEPT_SIZES = 16  # for each layer

_kernels: "WeakValueDictionary[int, BoundKernel]" = WeakValueDictionary()
_derived: "WeakValueDictionary[Any, Any]" = WeakValueDictionary()  # graphs share one copy of each derived weight
_deriving = threading.Lock()

_library = torch.library.Library("gputune", "FRAGMENT")
_library.define("kernel(int handle, Tensor[] inputs, SymInt[] shape) -> Tensor")
_library.impl("kernel", lambda handle, inputs, shape: _kernels[handle](*inputs), "CompositeExplicitAutograd")
torch.library.register_fake("gputune::kernel", lambda handle, inputs, shape: inputs[0].new_empty(shape), lib=_library)


class Wiring(NamedTuple):
    """A layer at one size, as plain data. Its results have the strides of PyTorch's, which later views rely on."""

    workload: dict[str, Any]
    sources: Sequence[str]
    before: Sequence[tuple[Sequence[Change], Shape | None]]  # for each source, or else a permutation
    after: Sequence[Change]
    channels_last: bool
    strides: Shape | None
    derived: dict[str, tuple[Sequence[Change], Shape | None]]

    @classmethod
    def of(cls, graph: Graph, layer: Layer, strides_of: Callable[[str], Shape | None]) -> "Wiring":
        operands = layer.operands(graph)
        return cls(
            layer.workload(graph).to_dict(),
            [operand.name for operand in operands.values()],
            [(operand.changes, layer.axis_order(key)) for key, operand in operands.items()],
            layer.results(graph)[layer.output].changes,
            layer.channels_last,
            None if layer.made else strides_of(layer.output),
            {name: (operand.changes, strides_of(name)) for name, operand in layer.derived.items()},
        )


def bound_weights(graph: Graph, layer: Layer, device: Any) -> dict[str, Any]:
    """The module's own tensors where the kernel takes them as they are; else derived ones."""
    workload, operands = layer.workload(graph), layer.operands(graph)
    shapes = {key: shape for key, shape in workload.input_shapes.items() if key not in operands}
    names = {key: operand.name for key, operand in layer.sources.items()}
    if not (layer.given or layer.folded or layer.parts or layer.channels_last or "scales" in shapes):
        names |= dict(zip(("w", "bias"), layer.head.inputs[1:], strict=False))
    stored = {key: graph.constants[name] for key, name in names.items() if key in shapes and name in graph.constants}
    own = {
        key: x
        for key, x in stored.items()
        if (x.shape, x.device, x.dtype) == (shapes[key], device, getattr(torch, workload.dtype)) and x.is_contiguous()
    }
    for key, array in layer.parameters(graph).items() if len(own) < len(shapes) else ():
        if key not in own:
            with _deriving:
                if (tensor := _derived.get(content := (content_key(array), device))) is None:
                    tensor = _derived[content] = as_tensor(torch, array).to(device)
            own[key] = tensor
    return own


class KernelCall:
    """Called with the graph's lengths and the layer's sources. Gives its result, and then the derived values."""

    def __init__(
        self, fitted: Any, weights: dict[str, Any], program_of: Callable[[Workload], Program], is_direct: bool = False
    ) -> None:
        self.__name__ = "gputune_layer"
        self._fitted = fitted
        self._program_of = program_of
        self._is_direct = is_direct
        self._bind = functools.lru_cache(KEPT_SIZES)(lambda program: BoundKernel(program, weights))
        self._followed = sorted(lengths_in(fitted))  # as a decoder's cache grows, only attention changes
        self._recent = functools.lru_cache(KEPT_SIZES)(self._prepare)

    def at(self, lengths: Lengths) -> tuple[Wiring, BoundKernel]:
        return self._recent(*[lengths[index] for index in self._followed])

    def _prepare(self, *followed: int) -> tuple[Wiring, BoundKernel]:
        wiring = Wiring(*fill(self._fitted, dict(zip(self._followed, followed, strict=True))))
        program = self._program_of(_workload(*wiring.workload.items()))
        kernel = self._bind(program.whole).on(program)
        _kernels[id(kernel)] = kernel
        return wiring, kernel

    def __call__(self, lengths: Lengths, *tensors: Any) -> tuple[Any, ...]:
        wiring, kernel = self.at(lengths)
        pairs = zip(tensors, wiring.before, strict=True)
        inputs = [x.permute(order) if order else _changed(x, changes) for x, (changes, order) in pairs]
        shape = kernel.program.output.shape
        y = kernel(*inputs) if self._is_direct else torch.ops.gputune.kernel.default(id(kernel), inputs, shape)
        y = _strided(y.permute(0, 3, 1, 2) if wiring.channels_last else _changed(y, wiring.after), wiring.strides)
        return y, *(_strided(_changed(y, changes), strides) for changes, strides in wiring.derived.values())


@functools.lru_cache(KEPT_SIZES)
def _workload(*fields: tuple[str, Any]) -> Workload:
    """A network's blocks ask for the same one, one after another."""
    return workload_from_dict(dict(fields))


def _changed(x: Any, changes: Sequence[Change]) -> Any:
    for op, (shape, dtype), setting in changes:
        if op == "Reshape":
            x = x.reshape(shape)
        elif op == "Transpose":
            x = x.permute(setting)
        elif op == "Slice":
            x = x.narrow(-1, setting, (shape or ())[-1])
        elif op == "Not":
            x = ~x
        else:
            x = x.new_zeros(shape, dtype=getattr(torch, str(dtype))).masked_fill_(x, setting)
    return x


def _strided(y: Any, strides: Shape | None) -> Any:
    if strides is None or y.stride() == strides:
        return y
    if all(size == 1 or a == b for size, a, b in zip(y.shape, y.stride(), strides, strict=True)):
        return y.as_strided(y.shape, strides)
    return torch.empty_strided(y.shape, strides, dtype=y.dtype, device=y.device).copy_(y)
