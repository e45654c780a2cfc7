"""Follows an outline's values from kernel to kernel, for one route. A value is only stored where it has to be."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from gputune.core.errors import InputError
from gputune.core.kernel import ARRIVALS, Kernel
from gputune.core.workload import OUTPUT
from gputune.graph.ir import Value, require_storable
from gputune.graph.operand import Change, Operand
from gputune.graph.sizes import Bounds, Dim, Mismatch
from gputune.plan.generated import OPERATORS
from gputune.plan.generated.code import Storage, Tensor, stored, weight
from gputune.plan.generated.kernel import Generator, is_long, work_in
from gputune.plan.generated.moves import sliced
from gputune.plan.generated.operator import Call, cast, constant, mapped, reshaped, scalar, transposed
from gputune.plan.outline import LayerStep, NodeStep, Outline, Step
from gputune.plan.plan import Signature


class Use(NamedTuple):
    """A call of a kernel."""

    name: str
    kernel: Kernel
    storages: dict[str, Storage]  # by buffer
    sizes: Sequence[Dim]


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:  # settings that ONNX's inference lets through
        raise InputError(f"gputune cannot run {what}: {error}") from error
    except Mismatch as error:
        raise Mismatch(f"{what}: {error}") from error


class Router:
    """`steps` has, for each step, the calls of which one runs."""

    def __init__(self, outline: Outline, bounds: Bounds, inputs: Mapping[str, Value], outputs: Sequence[str]) -> None:
        self.steps: list[list[Use]] = []
        self.signatures: dict[str, Signature] = {}  # of the generated kernels
        self._constants = outline.constants
        self._generator = Generator(bounds, self._add_generated)
        self._tensors: dict[str, Tensor] = {}
        self._operands: dict[Operand, Storage] = {}
        self._shared = _shared_values(outline.steps, outputs)
        self._orders = {  # in which layers read values
            operand.name: operand.changes[0].setting
            for step in outline.steps
            if isinstance(step, LayerStep)
            for operand in step.operands.values()
            if operand.changes and operand.changes[0].op == "Transpose" and operand.name not in outputs
        }
        self.inputs = [self._input(at, name, value) for at, (name, value) in enumerate(inputs.items())]
        for step in outline.steps:
            with _blaming(f"node {step.name!r}" + (f" ({step.op})" if isinstance(step, NodeStep) else "")):
                self._add_layer(step) if isinstance(step, LayerStep) else self._add_node(step)
        self.outputs = [self._output(at, name) for at, name in enumerate(outputs)]

    def _input(self, number: int, name: str, value: Value) -> Tensor:
        with _blaming(f"input {name!r}"):
            tensor = self._tensors[name] = stored(storage := Storage("input", 0, number), *_known(value))
        storage.nbytes = tensor.nbytes
        return tensor

    def _output(self, number: int, name: str) -> Tensor:
        """Its kernel writes it in place, unless it is an input, a weight or another output."""
        with _blaming(f"output {name!r}"):
            tensor = self._tensor(name)
            if (storage := self._generator.store(tensor)).pool != "arena":
                storage = self._generator.copy(tensor)
        storage.pool, storage.content = "output", number
        return tensor

    def _tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            require_storable(name, self._constants[name])
            self._tensors[name] = constant(self._constants[name])
        return self._tensors[name]

    def _add_node(self, step: NodeStep) -> None:
        shapes, dtypes = zip(*map(_known, step.results.values()), strict=True)
        call = Call(step.name, step.attributes, shapes, dtypes[0])
        made = OPERATORS[step.op].build(call, *(self._tensor(name) if name else None for name in step.inputs))
        for name, tensor, shape in zip(step.results, made if isinstance(made, list) else [made], shapes, strict=True):
            if tensor.shape != shape:
                raise ValueError(f"its result has the shape {list(tensor.shape)}, not {list(shape)}")
            tensor = cast(tensor, call.dtype)  # each node rounds, so the result does not depend on what fuses
            if is_long(tensor) or (name in self._shared and work_in(tensor)):
                order = self._orders.get(name, range(len(shape)))
                self._generator.store(turned := transposed(tensor, order))
                tensor = transposed(turned, np.argsort(order).tolist())
            self._tensors[name] = tensor

    def _add_layer(self, step: LayerStep) -> None:
        storages = {key: self._operand(operand) for key, operand in step.operands.items()}
        storages |= {key: Storage("weight", array.nbytes, array) for key, array in step.parameters().items()}
        result = stored(storage := Storage("arena", 0), *_known(next(iter(step.results.values())).start))
        storages[OUTPUT], storage.nbytes = storage, result.nbytes
        scratch: dict[str, Storage] = {}  # only one of the kernels runs, so they share it
        uses = []
        for name, kernel in step.kernels.items():
            repacked = {arg for launch in kernel.repacking for arg in launch.args}
            is_fixed = all(storages[arg].pool == "weight" for arg in repacked & storages.keys())
            own = dict(storages)
            for buffer in (buffer for buffer in kernel.buffers if buffer.name not in storages):
                if buffer.name in repacked and is_fixed:
                    own[buffer.name] = Storage("packed", buffer.nbytes)
                    continue
                pool = ARRIVALS if buffer.name == ARRIVALS else "arena"
                own[buffer.name] = kept = scratch.setdefault(buffer.name, Storage(pool, 0))
                kept.nbytes = max(kept.nbytes, buffer.nbytes)
            uses.append(Use(name, kernel, own, [step.sizes[size] for size, _, _ in kernel.ranges]))
        self.steps.append(uses)
        self._tensors |= {name: _changed(result, operand.changes) for name, operand in step.results.items()}

    def _operand(self, operand: Operand) -> Storage:
        if operand not in self._operands:
            tensor = _changed(self._tensor(operand.name), operand.changes)
            if operand.name in self._constants and not operand.changes:
                tensor = weight(self._constants[operand.name])
            self._operands[operand] = self._generator.store(tensor)
        return self._operands[operand]

    def _add_generated(
        self, kernel: Kernel, signature: Signature, storages: Sequence[Storage], sizes: Sequence[Dim]
    ) -> None:
        self.signatures[kernel.launches[0].entry] = signature
        named = {buffer.name: storage for buffer, storage in zip(kernel.buffers, storages, strict=True)}
        self.steps.append([Use(kernel.launches[0].entry, kernel, named, sizes)])


def _known(value: Value) -> tuple[Any, str]:
    if value.shape is None or value.dtype is None:
        raise ValueError("its shape or type is unknown")
    return tuple(value.shape), value.dtype


def _changed(x: Tensor, changes: Sequence[Change]) -> Tensor:
    for op, result, setting in changes:
        shape, dtype = _known(result)
        if op == "Reshape":
            x = reshaped(x, shape)
        elif op == "Transpose":
            x = transposed(x, setting)
        elif op == "Slice":
            x = sliced(x, shape, {len(shape) - 1: (setting, 1)})
        elif op == "Not":
            x = mapped("!{0}", x)
        else:
            x = cast(mapped("{0} ? {1} : 0", x, scalar(setting, "float32"), dtype="float32"), dtype)
    return x


def _shared_values(steps: Sequence[Step], outputs: Sequence[str]) -> set[str]:
    """Those that several kernels would each compute. A node goes into the kernel of its readers, if they have one."""
    kernels: dict[str, set[object]] = defaultdict(set, {name: {name} for name in outputs})
    for index, step in reversed(list(enumerate(steps))):
        readers = set().union(*(kernels[name] for name in step.results))
        own = readers if isinstance(step, NodeStep) and len(readers) <= 1 else {index}
        for name in step.inputs:
            kernels[name] |= own
    return {name for name, readers in kernels.items() if len(readers) > 1}
