"""Compares what each step leaves in memory with the same value from ONNX Runtime."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gputune.core.dtype import FLOAT32
from gputune.core.errors import InputError
from gputune.core.workload import OUTPUT, Array
from gputune.frontend.onnx.model import OnnxModel
from gputune.frontend.onnx.samples import ModelCopy, zero_past
from gputune.plan.plan import Held, Place, values_of
from gputune.tools.profile.subject import Run, Subject

MASK = 1e30  # a number beyond this only hides scores
NARROW_MASK = 1e4  # and in 16 bits, one beyond this does the same


class Difference(NamedTuple):
    """Of one value."""

    step: int | None  # that wrote it; None for an output's own check, after the last step
    node: str
    value: str
    error: float
    tolerance: float
    suspects: tuple[str, ...]  # the nodes that have led to it since values were last compared

    @property
    def is_wrong(self) -> bool:
        return self.error > self.tolerance


class _Trace(NamedTuple):
    """What a buffer has come from."""

    unchecked: tuple[str, ...] = ()
    epsilon: float = FLOAT32.epsilon  # the coarsest rounding on the way


def differences(
    subject: Subject, run: Run, model: OnnxModel, inputs: Mapping[str, Array], tolerance: float | None
) -> Iterator[Difference]:
    """In the order of the run. By default half the digits have to agree, of the narrowest float on the way."""
    plan, steps = subject.plan, subject.steps()
    if list(inputs) != model.input_names or [port.name for port in plan.given_outputs] != model.output_names:
        raise InputError(f"{model.path} has other inputs or outputs than the export")
    nodes = {name: str(node.name or node.output[0]) for node in model.proto.graph.node for name in node.output}
    held = {each.value for _, origin in steps for each in origin.held} & nodes.keys()
    expected = _reference(model, sorted({*held, *model.output_names}), inputs, subject.sizes[-1] if plan.cache else 0)
    traces: dict[tuple[str, int], _Trace] = {}

    def compared(step: int | None, name: str, got: Array, trace: _Trace) -> Difference:
        allowed = 2 * math.sqrt(trace.epsilon) if tolerance is None else tolerance
        error = error_of(got, expected[name])
        return Difference(step, nodes.get(name, name), name, error, allowed * _is_float(got), trace.unchecked)

    for number, (_, (call, origin)) in enumerate(zip(run.stepped(), steps, strict=True)):
        buffers = [pair for pair in zip(plan.kernels[call.kernel].buffers, call.places, strict=True) if pair[1]]
        read = [traces.get(place[:2], _Trace()) for buffer, place in buffers if place and buffer.role == "input"]
        names = dict.fromkeys([*(name for trace in read for name in trace.unchecked), *origin.nodes])
        trace = _Trace(tuple(names), max(FLOAT32.epsilon, origin.epsilon, *(each.epsilon for each in read)))
        for buffer, place in buffers:
            if place and buffer.role != "input":
                values = [each for each in origin.held if each.value in held and buffer.name == OUTPUT]
                for each in values:
                    got = _unpadded(_value(run, place, each, subject.sizes), expected[each.value].shape)
                    yield compared(number, each.value, got, trace)
                traces[place[:2]] = trace._replace(unchecked=()) if values else trace
    for at, (port, shape) in enumerate(zip(plan.given_outputs, subject.shapes[len(plan.inputs) :], strict=False)):
        got = run.read(Place("output", at, 0), port.dtype, shape)
        if port.counted:
            got = got.take(range(run.read(Place("output", port.counted[1], 0), "int64", ()).item()), port.counted[0])
        yield compared(None, port.name, got, traces.get(("output", at), _Trace()))


def error_of(got: Array, expected: Array) -> float:
    """The largest of an element, over its own size plus the root mean square of all. Infinite for another shape."""
    if got.shape != expected.shape:
        return math.inf
    if not _is_float(got):
        return float(np.mean(got != expected)) if got.size else 0
    with np.errstate(all="ignore"):
        got, expected = got.astype(np.float64), expected.astype(np.float64)
        is_masked = (np.abs(expected) > MASK) & (got * np.sign(expected) > NARROW_MASK)
        differs = (got != expected) & ~(np.isnan(got) & np.isnan(expected)) & ~is_masked
        usual = expected[np.abs(expected) <= MASK]
        scale = math.sqrt(np.square(usual).sum() / max(1, usual.size)) or 1
        errors = np.abs(got - expected)[differs] / (np.abs(expected[differs]) + scale)
    return math.inf if np.isnan(errors).any() else float(errors.max(initial=0))


def _is_float(array: Array) -> bool:
    return "float" in array.dtype.name


def _value(run: Run, place: Place, held: Held, sizes: tuple[int, ...]) -> Array:
    (_, shape), *rest = ((op, values_of(numbers, sizes)) for op, numbers in held.view)
    array = run.read(place, held.dtype, shape)
    for op, numbers in rest:
        if op == "Slice":
            array = array[..., numbers[0] : sum(numbers)]
        else:
            array = array.transpose(numbers) if op == "Transpose" else array.reshape(numbers)
    return array


def _unpadded(array: Array, shape: tuple[int, ...]) -> Array:
    """A value whose length depends on the data is stored at its largest."""
    return np.asarray(array[tuple(map(slice, shape))]) if array.ndim == len(shape) else array


def _reference(model: OnnxModel, names: Sequence[str], inputs: Mapping[str, Array], past: int) -> dict[str, Array]:
    """With none of ONNX Runtime's own fusions."""
    copy = ModelCopy(model)
    copy.nodes += model.proto.graph.node
    pasts = {name: zero_past(model, name, inputs, past) for name in model.inputs if name not in inputs}
    return dict(zip(names, copy.run(names, [{**inputs, **pasts}])[0], strict=True))
