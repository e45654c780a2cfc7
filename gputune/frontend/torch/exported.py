"""A whole PyTorch module as a graph, through torch.export."""

import contextlib
import inspect
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from gputune.core.errors import InputError, shown
from gputune.core.ranges import Range
from gputune.core.shapes import Shape, whole_numbers
from gputune.core.symbols import Scope, hinted, varies
from gputune.frontend.input_sizes import InputSizes
from gputune.frontend.torch.calls import rehearsal
from gputune.frontend.torch.decomposition import attach_decompositions
from gputune.frontend.torch.lowering import Traced
from gputune.frontend.torch.sizes import adopt_guards
from gputune.graph.ir import Graph
from gputune.graph.operators import Dims
from gputune.graph.passes.layouts import convolve_in_nhwc

LOGGERS = ("torch", "torch.export", "torch.fx.experimental.symbolic_shapes")
MESSAGE_LINES = 6  # of PyTorch's, which goes on to advise on its own API


class ExportedModule:
    """`shapes` is by the parameters of `forward`."""

    def __init__(self, module: Any, example_inputs: Any, shapes: Mapping[str, Sequence[int]] | None) -> None:
        if example_inputs is None:
            raise InputError("exporting a module needs example_inputs, such as example_inputs=(x,)")
        with rehearsal(module, example_inputs) as (stand_in, args, kwargs):
            self._flat = _Flat(stand_in, args, kwargs)
        examples = {name: tuple(x.shape) for name, x in self._flat.examples.items()}
        self.sizes = InputSizes(examples | _checked(shapes, self._flat.examples), {})
        self.output_names = self._flat.output_names  # known once it has been traced

    def graph(self, scope: Scope) -> Graph:
        """Traced anew for each scope, as the module's code may take another path there."""
        shapes = list(self.sizes.shapes(scope.sizes).values())
        try:
            with torch.no_grad(), _quiet():
                program = self._traced(shapes)
        except InputError:
            raise
        except Exception as error:  # the exporter raises many kinds
            raise InputError(f"PyTorch cannot export the module: {_cause(error)}") from error
        signature, tensors = program.graph_signature, program.state_dict | program.constants
        for changed in (spec for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT):
            if changed.kind != OutputKind.USER_INPUT_MUTATION:
                raise InputError(
                    f"the module changes {changed.target.removeprefix('module.')!r}; an export has no state"
                )
        ports = list(zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
        inputs = [node for node, spec in ports if spec.kind == InputKind.USER_INPUT]
        symbols = adopt_guards([node.meta["val"] for node in inputs], shapes)
        weights = {node: tensors[spec.target] for node, spec in ports if node not in inputs}
        traced = Traced(program.graph_module, scope, symbols, weights)
        results = zip(program.graph.output_node().args[0], signature.output_specs, strict=True)
        traced.graph.inputs = [traced.names[node] for node in inputs]
        traced.graph.outputs = [traced.names[node] for node, spec in results if spec.kind == OutputKind.USER_OUTPUT]
        traced.graph.nodes = [node for node in traced.graph.nodes if not node.op.startswith("_assert")]
        convolve_in_nhwc(traced.graph)
        return traced.graph

    def _traced(self, shapes: Sequence[Dims]) -> Any:
        axes = tuple({at: torch.export.Dim.AUTO for at, size in enumerate(shape) if varies(size)} for shape in shapes)
        inputs = tuple(map(_resized, self._flat.examples.values(), ([*map(hinted, shape)] for shape in shapes)))
        program = torch.export.export(self._flat, inputs, dynamic_shapes=(axes,) if any(axes) else None, strict=False)
        program = program.run_decompositions({})
        attach_decompositions(program.graph)
        return program


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes and gives only tensors. Other arguments are fixed, and other results, such as a cache, are left out."""

    def __init__(self, module: Any, args: Any, kwargs: Any) -> None:
        super().__init__()
        self.module = module
        signature = inspect.signature(module.forward)
        bound = signature.bind(*args, **kwargs).arguments
        named: dict[str, Any] = {}
        for name, value in bound.items():
            named |= value if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: value}
        by_position = {name: value for name, value in named.items() if name not in kwargs}
        self.examples = _tensors(by_position | kwargs)  # in the order of the leaves below
        leaves, structure = pytree.tree_flatten((args, kwargs))
        results: list[str] = []  # no attribute, as tracing restores those

        def call(tensors: Sequence[Any]) -> tuple[Any, ...]:
            rest = iter(tensors)
            args, kwargs = structure.unflatten([next(rest) if torch.is_tensor(leaf) else leaf for leaf in leaves])
            result = module(*args, **kwargs)
            if not (found := _tensors(result if isinstance(result, Mapping) else {"output": result})):
                raise InputError(f"the module returns no tensor, but {type(result).__name__}")
            results[:] = [f"output_{name}" if name in self.examples else name for name in found]
            return tuple(found.values())

        self.call = call
        self.output_names: Callable[[], list[str]] = lambda: results

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return self.call(tensors)


def _tensors(value: Any, name: str = "") -> dict[str, Any]:
    """By their paths, as in `states_0`."""
    if not isinstance(value, Mapping | tuple | list):
        return {name: value} if torch.is_tensor(value) else {}
    parts = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {k: v for key, part in parts for k, v in _tensors(part, f"{name}_{key}" if name else str(key)).items()}


def _checked(shapes: Any, examples: Mapping[str, Any]) -> dict[str, Shape]:
    if shapes is not None and (not isinstance(shapes, Mapping) or shapes.keys() - examples.keys()):
        raise InputError(f"shapes must be by input, and the module was given {list(examples)}, not {shown(shapes)}")
    given = {}
    for name, shape in (shapes or {}).items():
        sizes = whole_numbers(f"the shape of {name}", shape, 1, ranges=True)
        if len(sizes) != examples[name].ndim or not examples[name].numel():
            raise InputError(f"input {name!r} has shape {list(examples[name].shape)}, which {list(sizes)} does not fit")
        given[name] = tuple(size if isinstance(size, Range) and size.low < size.high else int(size) for size in sizes)
    return given


def _resized(example: Any, shape: Sequence[int]) -> Any:
    """Cut or repeated, and a tensor of its own, or tracing would take two for one input."""
    x, is_last = example, example.ndim == 4 and example.stride(1) == 1 < example.stride(3)
    for axis, count in enumerate(shape):
        x = x.index_select(axis, torch.arange(count, device=x.device) % x.shape[axis])
    return x.clone(memory_format=torch.channels_last if is_last else torch.contiguous_format)


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: " + " ".join(line.strip() for line in str(error).splitlines()[:MESSAGE_LINES])


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    levels = {logger: logger.level for logger in map(logging.getLogger, LOGGERS)}
    try:
        for logger in levels:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
