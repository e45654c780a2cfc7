"""The kernels that fill, copy and compare, against NumPy."""

import numpy as np
import pytest

from gputune.backend import nvrtc
from gputune.backend.array_kernels import SPAN, UNWRITTEN, ArrayKernels
from gputune.backend.gpu import Gpu
from gputune.backend.host.device import HostDevice
from gputune.core.target import TARGETS
from gputune.core.trial import TrialError
from gputune.runner import check
from gputune.templates.tunable import Case


@pytest.fixture
def device(runner):
    return HostDevice(backwards=True) if runner == "offline" else Gpu()


def verdict(device, got, expected, tolerance, kept=True):
    try:
        check.compare(device, device.put(got), Case({}, device.put(expected) if kept else expected), tolerance)
    except TrialError as error:
        return str(error)
    return None


@pytest.mark.parametrize("target", ["v100", "h100"])
def test_they_compile_without_spills(target):
    built = []
    ArrayKernels(lambda kernel: built.append(nvrtc.build(kernel, TARGETS[target])))
    assert [usage.spill_bytes for usage in built[0].usage.values()] == [0] * 4


@pytest.mark.parametrize("kept", [True, False], ids=["on the device", "uploaded in pieces"])
@pytest.mark.parametrize("dtype", UNWRITTEN)
def test_no_element_goes_unchecked(device, dtype, kept, monkeypatch):
    monkeypatch.setattr(check, "PIECE", SPAN + 5)
    size = 2 * SPAN + 77
    expected = (np.arange(2 * size, dtype=float) % 100)[::2]  # strided, so that the CPU takes it in pieces too
    assert verdict(device, expected.astype(dtype), expected, (0, 0), kept) is None
    for at in (0, 255, 256, SPAN - 1, SPAN, SPAN + 4, SPAN + 5, size - 1):
        got = expected.astype(dtype)
        got[[at, -1]] += 1
        message = f"wrong: on random inputs, output [{at}] is {got[at]}, not {expected[at]}"
        assert verdict(device, got, expected, (1e-3, 0.1), kept) == message
        got.view(f"u{got.itemsize}")[at] = UNWRITTEN[dtype]
        assert verdict(device, got, expected, (1e-3, 0.1), kept).startswith(f"unwritten: 1 of {size}")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_with_no_tolerance_the_reference_is_rounded_once(device, dtype):
    rng = np.random.default_rng(0)
    low = (rng.standard_normal(3000) * 10.0 ** rng.integers(-8, 4, 3000)).astype(dtype)
    ties = (low.astype(float) + np.nextafter(low, np.array(np.inf, dtype))) / 2
    expected = np.concatenate([ties, ties * (1 + 1e-12), ties * (1 - 1e-12), [0, 1e-42, 1e300, -np.inf, np.nan]])
    with np.errstate(over="ignore"):
        got = expected.astype(dtype)
    assert verdict(device, got, expected, (0, 0)) is None
    got[7] = np.nextafter(got[7], np.array(np.inf, dtype))
    assert "output [7]" in verdict(device, got, expected, (0, 0))


def test_the_tolerance_is_relative_plus_absolute(device):
    for got, right in ((102.4, True), (97.6, True), (102.6, False), (97.4, False), (np.nan, False), (np.inf, False)):
        assert (verdict(device, np.float32([got]), np.array([100.0]), (0.02, 0.5)) is None) == right


@pytest.mark.parametrize("seed", range(12))
def test_any_strided_copy_touches_its_elements_and_no_others(device, seed):
    rng = np.random.default_rng(seed)
    shape, dtype = rng.integers(1, 4, seed % 8), ("uint8", "float16", "float32", "float64")[seed % 4]
    hosts = [rng.integers(1, 200, 2 * shape).astype(dtype) for _ in "ab"]
    steps = [
        (..., *(slice(None, None, 2 * rng.choice([-1, 1])) if rng.random() < 0.7 else slice(n) for n in shape))
        for _ in "ab"
    ]
    order, repeats = rng.permutation(len(shape)), int(seed % 3 == 0 and len(shape) > 1)

    def views(arrays):
        to, source = (array[step].transpose(order) for array, step in zip(arrays, steps, strict=True))
        return to, source[0] if repeats else source

    arrays = list(map(device.put, hosts))
    device.arrays.copy(*views(arrays))
    np.copyto(*views(hosts))
    assert np.array_equal(device.download(arrays[0]), hosts[0])
