"""Checks a kernel's output, element by element, in buffers that show up stray reads and writes."""

import numpy as np

from gputune.kernel import Buffer, Kernel
from gputune.runner.device import Device, DeviceArray, Launcher, run_launches
from gputune.templates.reference import Array
from gputune.templates.tunable import Case, Tolerance
from gputune.trial import Failure, TrialError

GUARD_BYTES = 4096
POISON = 0xFF  # a NaN in every floating-point type
# Another NaN, which arithmetic on POISON never gives, so that "not written" differs from "computed from garbage".
UNWRITTEN = {"float16": 0x7E5A, "float32": 0x7FC5A5A5, "float64": 0x7FF85A5A5A5A5A5A, "int32": 0x7FC5A5A5}
CHUNK = 2**20  # elements compared at a time, which keeps the temporaries small


class GuardedBuffers:
    """A kernel's buffers for one case, each between guards of NaN, with everything but the inputs poisoned."""

    def __init__(self, device: Device, kernel: Kernel, case: Case) -> None:
        self.device = device
        self.kernel = kernel
        self.case = case
        self._raw: dict[str, DeviceArray] = {}
        self.arrays: dict[str, DeviceArray] = {}
        for buffer in kernel.buffers:
            raw = self._raw[buffer.name] = device.empty((buffer.nbytes + 2 * GUARD_BYTES,), "uint8")
            raw.fill(POISON)
            array = self.arrays[buffer.name] = raw[GUARD_BYTES:-GUARD_BYTES].view(buffer.dtype).reshape(buffer.shape)
            if buffer.role == "input":
                device.upload(array, _matching(buffer, case.inputs.get(buffer.name)))
        _matching(kernel.output, case.expected)
        self.clear_output()

    def clear_output(self) -> None:
        output = self.kernel.output
        self._raw[output.name][GUARD_BYTES:-GUARD_BYTES].view(_bits(output.dtype)).fill(UNWRITTEN[output.dtype])

    def run(self, launcher: Launcher) -> None:
        run_launches(self.kernel, launcher, self.arrays, once=True)
        run_launches(self.kernel, launcher, self.arrays, once=False)

    def verify(self, tolerance: Tolerance) -> None:
        for name, raw in self._raw.items():
            for side, guard in (("before", raw[:GUARD_BYTES]), ("after", raw[-GUARD_BYTES:])):
                if (self.device.download(guard) != POISON).any():
                    raise TrialError(Failure.FAULT, f"the kernel wrote {side} buffer {name}")
        compare(self.device.download(self.arrays[self.kernel.output.name]), self.case, tolerance)

    def verify_inputs(self) -> None:
        for name, values in self.case.inputs.items():
            if not np.array_equal(self.device.download(self.arrays[name]), values, equal_nan=True):
                raise TrialError(Failure.WRONG, f"the kernel changed its input {name}")


def check_kernel(
    device: Device, kernel: Kernel, launcher: Launcher, case: Case, tolerance: Tolerance
) -> GuardedBuffers:
    buffers = GuardedBuffers(device, kernel, case)
    buffers.run(launcher)
    buffers.verify(tolerance)
    buffers.verify_inputs()
    return buffers


def compare(output: Array, case: Case, tolerance: Tolerance) -> None:
    relative, absolute = tolerance
    got, expected = output.reshape(-1), case.expected.reshape(-1)
    unwritten = np.count_nonzero(got.view(_bits(got.dtype.name)) == UNWRITTEN[got.dtype.name])
    if unwritten:
        raise TrialError(Failure.UNWRITTEN, f"{unwritten} of {got.size} outputs were never written")
    for start in range(0, got.size, CHUNK):
        part, wanted = got[start : start + CHUNK], expected[start : start + CHUNK]
        if tolerance == (0, 0):
            wanted = wanted.astype(got.dtype)
        with np.errstate(invalid="ignore"):
            right = np.abs(part - wanted) <= absolute + relative * np.abs(wanted)
        if not (finite := np.isfinite(wanted)).all():  # any error would be within the tolerance of an infinity
            right = np.where(finite, right, (part == wanted) | (np.isnan(part) & np.isnan(wanted)))
        if not right.all():
            first = int(np.argmin(right))
            position = [int(i) for i in np.unravel_index(start + first, output.shape)]
            inputs = "integer" if case.integers else "random"
            raise TrialError(
                Failure.WRONG, f"on {inputs} inputs, output {position} is {part[first]}, not {wanted[first]}"
            )


def _matching(buffer: Buffer, values: Array | None) -> Array:
    if values is None or values.shape != buffer.shape or (buffer.role == "input" and values.dtype != buffer.dtype):
        raise TrialError(Failure.LAUNCH, f"buffer {buffer.name} differs from that of the default config")
    return values


def _bits(dtype: str) -> str:
    return f"uint{8 * np.dtype(dtype).itemsize}"
