"""Writes a PyTorch module as an ONNX file, which is how a whole module gets exported."""

import contextlib
import inspect
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from gputune.core.errors import Error, InputError, shown
from gputune.core.ranges import Range, size_keys
from gputune.core.shapes import Shape, whole_numbers
from gputune.frontend.onnx.file import CHANNELS_LAST
from gputune.frontend.torch.calls import rehearsal
from gputune.frontend.torch.masks import BooleanMasks

LOGGERS = ("torch", "torch.onnx", "torch.export", "torch.fx.experimental.symbolic_shapes", "onnxscript", "onnx_ir")
MESSAGE_LINES = 6  # of PyTorch's, which goes on to advise on its own API

SizeKey = tuple[Range, int]


def module_to_onnx(
    module: Any, example_inputs: Any, shapes: Mapping[str, Sequence[int]] | None, folder: Path
) -> tuple[Path, dict[str, Shape]]:
    """The file, and the shapes to read it at. `shapes` is by the parameters of `forward`."""
    try:
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise Error("exporting a module needs the onnxscript package: pip install onnxscript") from error
    if example_inputs is None:
        raise InputError("exporting a module needs example_inputs, such as example_inputs=(x,)")
    with rehearsal(module, example_inputs) as (stand_in, args, kwargs), torch.no_grad(), _quiet():
        flat = _Flat(stand_in, args, kwargs)
        given = _checked(shapes, flat.examples)
        try:
            program = _converted(flat, given)
        except InputError:
            raise
        except Exception as error:  # the exporter raises many kinds
            raise InputError(f"PyTorch cannot export the module: {_cause(error)}") from error
    path = folder / f"{type(stand_in).__name__}.onnx"
    program.save(path)
    return path, given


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
            with BooleanMasks():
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


def _inputs(flat: _Flat, shapes: Mapping[str, Shape], sizes: Mapping[SizeKey, int]) -> tuple[Any, ...]:
    """The examples, cut or repeated. Each is a tensor of its own, or tracing would take two for one input."""
    tensors = []
    for name, x in flat.examples.items():
        keys = size_keys(shapes.get(name, ()))
        for axis, size in enumerate(shapes.get(name, ())):
            count = sizes[keys[axis]] if axis in keys else size
            x = x.index_select(axis, torch.arange(count, device=x.device) % x.shape[axis])
        tensors.append(x.clone(memory_format=torch.contiguous_format))
    return tuple(tensors)


def _converted(flat: _Flat, shapes: Mapping[str, Shape]) -> Any:
    keys = {name: size_keys(shapes.get(name, ())) for name in flat.examples}
    labels: dict[SizeKey, str] = {}  # each is named after its first axis
    for name, own in keys.items():
        for axis, key in own.items():
            labels.setdefault(key, f"{name}_{axis}")
    dims = {key: torch.export.Dim(f"size{at}", min=key[0].low, max=key[0].high) for at, key in enumerate(labels)}
    axes = tuple({axis: dims[key] for axis, key in own.items()} for own in keys.values())
    sizes = {key: max(2, key[0].low) for key in labels}  # tracing takes a size of 1 to be fixed
    # Called apart, as torch.onnx.export would narrow a range that the module's code does not hold for.
    traced = torch.export.export(
        flat, _inputs(flat, shapes, sizes), dynamic_shapes=(axes,) if dims else None, strict=False
    )
    for key in (key for key in labels if key[0].low == 1):
        _require_same(traced, flat, shapes, sizes | {key: 1})
    names = {"input_names": list(flat.examples), "output_names": flat.output_names()}
    program = torch.onnx.export(traced, dynamo=True, optimize=False, verbose=False, **names)
    if changed := list(program.exported_program.graph_signature.buffers_to_mutate.values()):
        raise InputError(
            f"the module changes its buffer {changed[0].removeprefix('module.')!r}; an export has no state"
        )
    _optimize(program)
    for value in program.model.graph.inputs:
        named = {axis: labels[key] for axis, key in keys[value.name].items()}
        value.shape = type(value.shape)([named.get(axis, size) for axis, size in enumerate(value.shape)])
    tensors = flat.state_dict() | flat.examples
    program.model.metadata_props[CHANNELS_LAST] = "\n".join(name for name, x in tensors.items() if _is_last(x))
    return program


def _require_same(traced: Any, flat: _Flat, shapes: Mapping[str, Shape], sizes: Mapping[SizeKey, int]) -> None:
    """Tracing assumes that a size which varies is not 1, and checks nothing for it."""
    got, wanted = (call(*_inputs(flat, shapes, sizes)) for call in (traced.module(), flat))
    try:
        torch.testing.assert_close(tuple(got), wanted, rtol=1e-2, atol=1e-3, equal_nan=True)
    except AssertionError as error:
        raise InputError("the module computes something else where a size is 1; start its Range at 2") from error


def _optimize(program: Any) -> None:
    """With the vectors passing for inputs: it would drop a bias of zeros, and so change the layer's workload."""
    graph = program.model.graph
    vectors = {
        value: value.const_value
        for value in graph.initializers.values()
        if len(value.const_value.shape) == 1 and value.name.startswith("module.")
    }
    for value in vectors:
        del graph.initializers[value.name]
        value.const_value = None
        graph.inputs.append(value)
    program.optimize()
    graph = program.model.graph
    for value, tensor in vectors.items():
        graph.inputs.remove(value)
        value.const_value = tensor
        graph.register_initializer(value)
    for part in (graph, *graph):
        part.metadata_props.clear()  # stack traces, with this machine's paths


def _is_last(x: Any) -> bool:
    """By every stride, as a convolution decides it."""
    if not torch.is_tensor(x) or x.ndim != 4:
        return False
    _, channels, height, width = x.shape
    return bool(
        x.stride() == (height * width * channels, 1, width * channels, channels) and height * width * channels > 1
    )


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
