"""Checks a kernel's output, element by element, in buffers that show up stray reads and writes.

All of it runs on the device, and only a few counts come back. A case's arrays may lie there, or on the host.
"""

import itertools
import math
from collections.abc import Iterator, Mapping

import ml_dtypes
import numpy as np

from gputune.backend.array_kernels import UNWRITTEN
from gputune.backend.device import Device, run_launches
from gputune.backend.host.device import HostDevice
from gputune.core.kernel import CONSTANT, GIVEN, WRITTEN, Buffer, DeviceArray, Kernel, Launcher
from gputune.core.trial import Failure, TrialError
from gputune.core.workload import Array, Tolerance
from gputune.runner.worker import SETUP_SECONDS, allow
from gputune.templates.expected import Expected, wrong_elements
from gputune.templates.tunable import Case

SLOWEST_HOST_FLOPS = 2e7  # stretches the timeout by a second
GUARD_BYTES = 4096
UNLIKELY = 0xA5A5A5A5A5A5A5A5  # in an output whose type has no NaN to spare
CHANGED_INPUT = "the kernel changed its input "
PIECE = 2**23  # elements that are uploaded at a time, of an array that the device does not keep


def poison(dtype: str, number: int) -> int:
    """The bits around a kernel's buffer of that number. Neither arithmetic nor a copy from another buffer keeps them.

    For floats it is a signalling NaN, which any operation makes quiet.
    """
    if "float" not in dtype and "complex" not in dtype:
        return int.from_bytes(bytes([0xFE - number % 64]) * 8)
    kind = ml_dtypes.finfo(np.dtype(dtype))  # type: ignore[no-untyped-call]
    word = (2**kind.bits - 1) ^ (1 << (kind.nmant - 1)) ^ (number % 63)
    return int.from_bytes(int(word).to_bytes(kind.bits // 8) * (64 // kind.bits))


class GuardedBuffers:
    """A kernel's buffers for one case, each between guards of NaN, with everything but the inputs poisoned."""

    def __init__(self, device: Device, kernel: Kernel, case: Case) -> None:
        if case.sizes:
            shapes = {name: values.shape for name, values in case.inputs.items()}
            kernel = kernel.at(case.sizes, shapes | {kernel.output.name: case.expected.shape})
        self.device = device
        self.kernel = kernel
        self.case = case
        self.arrays: dict[str, DeviceArray] = {}
        self._guards: dict[str, tuple[DeviceArray, DeviceArray]] = {}  # by where they lie, each with a copy
        for number, buffer in enumerate(kernel.buffers):
            guard = GUARD_BYTES // np.dtype(buffer.dtype).itemsize
            whole = device.empty((math.prod(buffer.shape) + 2 * guard,), buffer.dtype)
            untouched = device.empty((guard,), buffer.dtype)
            for array in (whole, untouched):
                device.arrays.fill(array, poison(buffer.dtype, number))
            self._guards[f"before buffer {buffer.name}"] = whole[:guard], untouched
            self._guards[f"after buffer {buffer.name}"] = whole[-guard:], untouched
            array = self.arrays[buffer.name] = whole[guard:-guard].reshape(buffer.shape)
            if buffer.role in GIVEN:
                values = _matching(buffer, case.inputs.get(buffer.name))
                (device.arrays.copy if device.holds(values) else device.upload)(array, values)
        written = {buffer.name: buffer for buffer in kernel.with_role(*WRITTEN)}
        for name, expected in case.outputs(kernel, (0, 0)).items():
            if name not in written or expected.values.shape != written[name].shape:
                raise TrialError(Failure.LAUNCH, f"buffer {name} differs from that of the default config")
        self.arrays |= {each.name: each.value for each in kernel.values}
        self.clear_output()

    def clear_output(self) -> None:
        for buffer in self.kernel.with_role("output"):
            self.device.arrays.fill(self.arrays[buffer.name], UNWRITTEN.get(buffer.dtype, UNLIKELY))

    def run(self, launcher: Launcher) -> None:
        ordered = sorted(self.kernel.launches, key=lambda launch: not launch.once)
        run_launches([*self.kernel.uploading, *ordered], launcher, self.arrays)
        self.device.synchronize()

    def verify(self, tolerance: Tolerance) -> None:
        device, guards = self.device, self._guards
        inputs = {buffer.name: self.case.inputs[buffer.name] for buffer in self.kernel.with_role("input", CONSTANT)}
        tally = device.put(np.zeros(len(guards) + len(inputs), np.uint64))
        for index, (guard, untouched) in enumerate(guards.values()):
            device.arrays.count_differences(guard, untouched, tally[index:])
        for index, (name, values) in enumerate(inputs.items(), len(guards)):
            for _, part, original in _pieces(device, self.arrays[name], values):
                device.arrays.count_differences(part, original, tally[index:])
        changed = [place for place, count in zip([*guards, *inputs], device.download(tally), strict=True) if count]
        if changed and changed[0] in guards:
            raise TrialError(Failure.FAULT, f"the kernel wrote {changed[0]}")
        self.compare(self.arrays, tolerance)
        if changed:
            raise TrialError(Failure.WRONG, CHANGED_INPUT + changed[0])

    def compare(self, arrays: Mapping[str, DeviceArray], tolerance: Tolerance) -> None:
        """The outputs among these arrays, which may be copies of its own."""
        for name, values in self.case.changed.items():
            _compare(self.device, arrays[name], Expected(values, tolerance), name)
        if not isinstance(self.case.expected, Mapping):
            return compare(self.device, arrays[self.kernel.output.name], self.case, tolerance)
        for name, expected in self.case.expected.items():
            (_compare_on_host if expected.dtype is not None else _compare)(self.device, arrays[name], expected, name)
        if self.case.verify:
            outputs = {b.name: self.device.download(arrays[b.name]) for b in self.kernel.with_role(*WRITTEN)}
            if not self.case.expected and all(itertools.starmap(self._is_untouched, outputs.items())):
                raise TrialError(Failure.UNWRITTEN, "it changes no array")
            self.case.verify(outputs)
        return None

    def _is_untouched(self, name: str, values: Array) -> bool:
        if name in self.case.inputs:
            return values.tobytes() == _on_host(self.device, self.case.inputs[name]).tobytes()
        width = min(values.itemsize, 8)
        return bool((values.view(f"u{width}") == UNWRITTEN.get(values.dtype.name, UNLIKELY) % 256**width).all())


def check_kernel(
    device: Device, kernel: Kernel, launcher: Launcher, case: Case, tolerance: Tolerance
) -> GuardedBuffers:
    buffers = GuardedBuffers(device, kernel, case)
    buffers.run(launcher)
    buffers.verify(tolerance)
    return buffers


def check_within(
    seconds: float, device: Device, kernel: Kernel, launcher: Launcher, case: Case, tolerance: Tolerance
) -> GuardedBuffers:
    """Only the candidate's own run counts against its time."""
    buffers = GuardedBuffers(device, kernel, case)
    if isinstance(device, HostDevice):
        device.patience = 0.8 * seconds
    allow(seconds)
    buffers.run(launcher)
    allow(SETUP_SECONDS)
    buffers.verify(tolerance)
    return buffers


def compare(device: Device, output: DeviceArray, case: Case, tolerance: Tolerance) -> None:
    what = f"on {'integer' if case.integers else 'random'} inputs, output "
    _compare(device, output, Expected(case.expected, tolerance), what)


def _compare(device: Device, output: DeviceArray, expected: Expected, what: str) -> None:
    tally = device.put(np.zeros(2, np.uint64))
    for start, part, wanted in _pieces(device, output, expected.values):
        device.arrays.compare(part, wanted, expected.tolerance, output.size - start, tally)
    unwritten, distance = map(int, device.download(tally))
    if unwritten:
        raise TrialError(Failure.UNWRITTEN, f"{unwritten} of {output.size} outputs were never written")
    if distance:
        first = output.size - distance
        got, wanted = (_on_host(device, a.reshape(-1)[first : first + 1]) for a in (output, expected.values))
        raise _wrong(what, first, output.shape, got[0], wanted[0])


def _compare_on_host(device: Device, output: DeviceArray, expected: Expected, what: str) -> None:
    """For the types that the device's comparison lacks. Where the bits are equal, nothing has to come back."""
    tally = device.put(np.zeros(1, np.uint64))
    for _, part, wanted in _pieces(device, output, expected.values):
        device.arrays.count_differences(part, wanted, tally)
    if device.download(tally)[0]:
        got, wanted = (_on_host(device, a).reshape(-1).view(expected.dtype) for a in (output, expected.values))
        for first in np.flatnonzero(wrong_elements(got, wanted, expected.tolerance))[:1]:
            shape = output.shape if got.dtype == output.dtype else output.shape[:-1]
            raise _wrong(what, first, shape, got[first], wanted[first])


def _on_host(device: Device, array: DeviceArray) -> Array:
    values: Array = device.download(array) if device.holds(array) else array
    return values


def _wrong(what: str, number: int, shape: tuple[int, ...], got: object, wanted: object) -> TrialError:
    return TrialError(Failure.WRONG, f"{what}{list(map(int, np.unravel_index(number, shape)))} is {got}, not {wanted}")


def _pieces(device: Device, array: DeviceArray, values: Array) -> Iterator[tuple[int, DeviceArray, DeviceArray]]:
    """Like parts of the two, both on the device, and where they start."""
    if device.holds(values):
        yield 0, array, values
        return
    array, values = array.reshape(-1), values.reshape(-1)
    for start in range(0, array.size, PIECE):
        yield start, array[start : start + PIECE], device.put(values[start : start + PIECE])


def _matching(buffer: Buffer, values: Array | None) -> Array:
    if values is None or values.shape != buffer.shape or values.dtype != buffer.dtype:
        raise TrialError(Failure.LAUNCH, f"buffer {buffer.name} differs from that of the default config")
    return values
