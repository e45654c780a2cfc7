"""bfloat16 and split float32 on float16 tensor cores, for inputs that float16 cannot hold."""

from dataclasses import replace

import numpy as np
import pytest
from support import built_in

import gputune as gt
from gputune.backend.device import run_launches
from gputune.backend.gpu import Gpu
from gputune.backend.host.device import HostDevice
from gputune.core.trial import TrialError
from gputune.runner.check import check_kernel

TYPES = {"bfloat16": {"dtype": "bfloat16"}, "split": {"precision": "split"}}
LAYERS = {
    "dense": lambda **types: gt.Dense((21, 72), (24, 72), **types),
    "matmul": lambda **types: gt.Matmul((2, 9, 40), (2, 40, 12), **types),
    "NCHW": lambda **types: gt.Conv2d((2, 8, 4, 3), (6, 8, 3, 3), padding=1, **types),
    "NHWC": lambda **types: gt.Conv2d((2, 4, 3, 8), (3, 3, 4, 8), padding=1, groups=2, layout="NHWC", **types),
}
ATTENTION = gt.Attention((1, 2, 20, 24), (1, 2, 40, 24), mask=(1, 1, 1, 40), dtype="bfloat16")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return Gpu() if request.param == "gpu" else HostDevice()


def computed(workload, inputs, device, old="", new=""):
    """By the V100's default kernel, whose source later GPUs run too; and the inputs as it got them."""
    operator = built_in(workload)
    kernel = operator.render(config := operator.default())
    assert config["variant"] == "volta" and old in kernel.source
    inputs = {name: np.asarray(values, workload.dtype_of(name)) for name, values in inputs.items()}
    arrays = {b.name: device.empty(b.shape, b.dtype) for b in kernel.buffers}
    arrays |= {name: device.put(values) for name, values in inputs.items()}
    run_launches(kernel.launches, device.load(replace(kernel, source=kernel.source.replace(old, new))), arrays)
    return device.download(arrays["y"]).astype(float), {name: values.astype(float) for name, values in inputs.items()}


def awkward(rng, shape, kind):
    values = rng.standard_normal(shape)
    if kind == "wide":
        return values * 2.0 ** rng.integers(-50, 50, shape) * (rng.random(shape) < 0.3)
    if kind == "infinite":
        values.flat[rng.integers(values.size, size=3)] = np.inf, -np.inf, np.nan
        return values * 2.0 ** rng.choice([0, -45], shape)
    return values * {"tiny": 2.0**-110, "huge": 2.0**110, "zero": 0, "usual": 1}[kind]


@pytest.mark.long
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("types", TYPES)
def test_a_product_is_right_for_any_numbers(types, layer, device):
    workload, rng = LAYERS[layer](**TYPES[types]), np.random.default_rng(0)
    for kinds in ("wide wide", "tiny huge", "huge tiny", "zero wide", "wide usual", "usual wide", "infinite wide"):
        x, w = kinds.split()
        given = {"x": awkward(rng, workload.input, x), "w": awkward(rng, workload.weight, w)}
        got, inputs = computed(workload, given, device)
        with np.errstate(invalid="ignore"):
            expected, terms = (workload.reference({name: f(a) for name, a in inputs.items()}) for f in (np.array, abs))
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(got[~finite], expected[~finite])
        allowed = workload.element.epsilon * abs(expected) + 2.0**-19 * terms
        assert (abs(got[finite] - expected[finite]) <= allowed[finite]).all(), kinds


@pytest.mark.long
@pytest.mark.parametrize("depth", [256, 4096])
@pytest.mark.parametrize("mean", [0, 1])
def test_split_is_as_accurate_as_a_loop_in_float32(mean, depth, device):
    workload, rng = gt.Dense((32, depth), (32, depth), precision="split"), np.random.default_rng(depth)
    got, inputs = computed(workload, {name: rng.normal(mean, 1, (32, depth)) for name in "xw"}, device)
    loop = np.zeros((32, 32), np.float32)
    for k in range(depth):
        loop = (loop + np.outer(inputs["x"][:, k], inputs["w"][:, k])).astype(np.float32)
    ours, theirs = (np.linalg.norm(each - workload.reference(inputs)) for each in (got, loop))
    assert ours <= 1.7 * theirs


@pytest.mark.parametrize("types", TYPES)
def test_usual_numbers_and_rows_of_zeros_stay_on_the_tensor_cores(types):
    """After a GELU, many numbers are too small for float16 beside their row's largest."""
    workload, rng = LAYERS["dense"](**TYPES[types]), np.random.default_rng(0)
    x = rng.standard_normal(workload.input) * 2.0 ** rng.choice([0, -60], workload.input)
    x[3] = 0
    inputs = {"x": x, "w": rng.standard_normal(workload.weight)}
    assert np.isfinite(computed(workload, inputs, HostDevice(), "has_doubt)) make_anew(core)", "has_doubt))")[0]).all()


def attention_inputs(kind):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal(shape) for shape in (ATTENTION.query, ATTENTION.key, ATTENTION.key))
    mask = np.arange(40).reshape(ATTENTION.mask) != 5
    if kind == "a huge hidden value":
        v[0, 0, 5] = 2.0**60
    elif kind == "a huge value of little weight":
        q[..., 0], k[..., 0], k[:, :, 7, 0], v[:, :, 7] = 1, 0, -160, 2.0**48
    elif kind == "tiny columns of values":
        v[..., ::3] *= 2.0**-50
    elif kind == "wide queries and keys":
        q[..., ::2], k[..., ::2] = q[..., ::2] * 2.0**45, k[..., ::2] * 2.0**-45
    elif kind == "all far from 1":
        q, k, v = q * 2.0**50, k * 2.0**-50, v * 2.0**100
    elif kind == "an infinite value":
        v[0, 1, 9, 2] = np.inf
    return {"q": q, "k": k, "v": v, "mask": mask}


@pytest.mark.parametrize(
    "kind",
    [
        *("a huge hidden value", "a huge value of little weight", "tiny columns of values"),
        *("wide queries and keys", "all far from 1", "an infinite value"),
    ],
)
def test_attention_is_right_for_any_numbers(kind, device):
    got, inputs = computed(ATTENTION, attention_inputs(kind), device)
    expected, terms = (ATTENTION.reference(inputs | {"v": f(inputs["v"])}) for f in (np.array, abs))
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    assert (abs(got[finite] - expected[finite]) <= 2.0**-7 * terms[finite]).all()


def test_usual_attention_stays_on_the_tensor_cores():
    got, _ = computed(ATTENTION, attention_inputs(""), HostDevice(), "{sums[i]}, inverse_of(total)", "{1e9f}, 1")
    assert abs(got).max() < 5


@pytest.mark.long
@pytest.mark.parametrize(
    "workload", [ATTENTION, *(make(**TYPES[t]) for make in LAYERS.values() for t in TYPES)], ids=str
)
def test_the_tuners_check_needs_the_slow_path(workload):
    operator, device = built_in(workload), HostDevice()
    kernel = operator.render(config := operator.default())
    source = kernel.source.replace("is_sure ? restored", "true ? restored").replace(
        "if (!is_safe || !finite)", "if (0)"
    )
    launcher = device.load(replace(kernel, source=source.replace("has_doubt |= !is_sure", "")))
    with pytest.raises(TrialError, match="wrong"):
        for case in operator.cases():
            check_kernel(device, kernel, launcher, case, operator.tolerance(config, case))
