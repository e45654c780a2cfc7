"""The CUDA source against NumPy: on the CPU, and on a GPU where there is one."""

import math
import mmap
import random

import numpy as np
import pytest
from draws import VARIANTS, draw_case, draw_forms, draw_ranges, draw_workload, takes_ranges
from support import built_in

import gputune as gt
from gputune.backend import nvrtc
from gputune.backend.gpu import Gpu
from gputune.backend.host.device import HostDevice, HostModule
from gputune.core.activation import ACTIVATIONS
from gputune.core.target import TARGETS
from gputune.runner.check import check_kernel
from gputune.templates import source
from gputune.tools.inspection import inspect_kernel


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request):
    return Gpu() if request.param == "gpu" else None


def check(operator, config, gpu=None):
    kernel = operator.render(config)
    for index, case in enumerate(operator.cases()):
        device = gpu or HostDevice(backwards=index % 2 == 1)
        launcher, tolerance = device.load(kernel), operator.tolerance(config, case)
        buffers = check_kernel(device, kernel, launcher, case, tolerance)
    first = device.download(buffers.arrays["y"]).copy()
    buffers.run(launcher)
    assert np.array_equal(device.download(buffers.arrays["y"]), first), "a second call on the same buffers differs"


def test_the_order_of_the_knobs_does_not_change_the_source():
    operator = built_in(gt.Dense((64, 64), (64, 64)))
    assert operator.render(dict(reversed(operator.default().items()))) == operator.render(operator.default())


@pytest.mark.long
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("op", "variant"), VARIANTS)
def test_any_valid_config_is_right(op, variant, seed, gpu):
    operator, config = draw_case(
        random.Random(f"{op} {variant} {seed}"), op, variant, gpu.info.target if gpu else TARGETS["a100"]
    )
    if gpu and variant not in operator.variants:
        pytest.skip(f"this GPU lacks {variant}")
    check(operator, config, gpu)


@pytest.mark.parametrize("warp", [48, pytest.param(80, marks=pytest.mark.long)])
@pytest.mark.parametrize("side", "mn")
@pytest.mark.parametrize("variant", ["volta", *(pytest.param(v, marks=pytest.mark.long) for v in ("wmma", "mma"))])
def test_a_second_warp_whose_size_is_no_power_of_two(variant, side, warp):
    """Neither operand is K-major, and both fill the block."""
    conv = gt.Conv2d((1, 8, 13, 13), (168, 8, 2, 2), padding=1, dtype="float16")
    config = dict.fromkeys(("block_m", "block_n", "block_k", "warp_m", "warp_n"), 16)
    config |= dict.fromkeys(("vector", "stages", "split_k", "swizzle"), 1)
    config |= {"variant": f"{variant}_repacked", f"block_{side}": 2 * warp, f"warp_{side}": warp}
    check(built_in(conv, "a100" if variant == "mma" else "v100"), config)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("variant", [name for op, name in VARIANTS if op == "dense"])
def test_gated_and_quantized_layers_are_right(variant, seed, gpu):
    def change(rng, dense):
        return draw_ranges(rng, draw_forms(rng, dense)) if seed % 3 == 2 else draw_forms(rng, dense)

    target = gpu.info.target if gpu else TARGETS["a100"]
    operator, config = draw_case(random.Random(f"forms {variant} {seed}"), "dense", variant, target, change)
    if gpu and variant not in operator.variants:
        pytest.skip(f"this GPU lacks {variant}")
    if seed < 2:
        nvrtc.build(operator.render(config), operator.target)
    check(operator, config, gpu)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("op", "variant"), [pair for pair in VARIANTS if takes_ranges(*pair)])
def test_kernels_with_ranges_are_right_at_several_sizes(op, variant, seed, gpu):
    target = gpu.info.target if gpu else TARGETS["a100"]
    operator, config = draw_case(random.Random(f"ranges {op} {variant} {seed}"), op, variant, target, draw_ranges)
    if gpu and variant not in operator.variants:
        pytest.skip(f"this GPU lacks {variant}")
    if not seed:
        nvrtc.build(operator.render(config), operator.target)
    check(operator, config, gpu)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("variant", ["simt", "wmma", "volta", "mma", "depthwise"])
def test_convolutions_read_their_images_size_at_launch(variant, seed, gpu):
    def change(rng, conv):
        while not conv.image_varies or conv.precision == "split" or (variant, conv.dtype) == ("volta", "bfloat16"):
            conv = draw_ranges(rng, draw_workload(rng, "conv2d", variant), images=True)
        return conv

    target = gpu.info.target if gpu else TARGETS["a100"]
    operator, config = draw_case(random.Random(f"images {variant} {seed}"), "conv2d", variant, target, change)
    if gpu and variant not in operator.variants:
        pytest.skip(f"this GPU lacks {variant}")
    nvrtc.build(operator.render(config), operator.target)
    check(operator, config, gpu)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("variant", [name for op, name in VARIANTS if op == "conv2d" and "winograd" not in name])
def test_a_nan_reaches_just_the_windows_that_hold_it(variant, seed):
    operator, config = draw_case(random.Random(f"nan {variant} {seed}"), "conv2d", variant, TARGETS["a100"])
    conv, kernel, device = operator.workload, operator.render(config), HostDevice()
    inputs = {name: np.ones(shape) for name, shape in conv.input_shapes.items()}
    inputs["x"].flat[np.random.default_rng(seed).integers(inputs["x"].size, size=2)] = np.nan
    arrays, launcher = {b.name: device.empty(b.shape, b.dtype) for b in kernel.buffers}, device.load(kernel)
    for name, values in inputs.items():
        arrays[name][...] = values
    for launch in kernel.launches:
        launcher(launch, [arrays[name] for name in launch.args])
    assert np.array_equal(np.isnan(arrays["y"].astype(float)), np.isnan(conv.reference(inputs)))


@pytest.mark.long
@pytest.mark.parametrize(
    ("op", "variant", "target"),
    [
        (op, variant, target)
        for op, variant in VARIANTS
        for target in ("v100", "a100", "h100")
        if not variant.startswith("mma" if target == "v100" else "volta")
    ],
)
def test_each_variant_compiles_for_each_architecture(op, variant, target):
    operator, config = draw_case(random.Random(f"{op} {variant} {target}"), op, variant, TARGETS[target])
    kernel = operator.render(config)
    assert set(nvrtc.build(kernel, TARGETS[target]).usage) == {launch.entry for launch in kernel.launches}


@pytest.mark.parametrize(
    "workload",
    [
        gt.Dense((1,), (1, 1)),
        gt.Dense((4, 1000), (37, 1000), "float16", bias=True),
        gt.Dense((131, 1031), (67, 1031)),
        gt.Conv2d((1, 1, 1, 1), (1, 1, 1, 1), padding=(3, 0, 0, 2)),
        gt.Conv2d((1, 9, 9, 6), (3, 3, 1, 6), dilation=20, padding=20, groups=6, layout="NHWC"),
        gt.BroadcastAdd((), ()),
        gt.BroadcastAdd((2, 1) * 5, (1, 2) * 5, "float16"),
    ],
    ids=lambda workload: workload.name,
)
def test_defaults_are_right(workload, gpu):
    check(built_in(workload), built_in(workload).default(), gpu)


@pytest.mark.parametrize(("width", "padding"), [(12, 1), (10, 1), (8, (1, 1, 0, 3)), (8, (1, 0, 1, 2))])
@pytest.mark.parametrize("variant", ["winograd2_fused", "winograd4_fused"])
def test_fused_winograd_is_right_with_and_without_wide_loads(variant, width, padding, gpu):
    operator = built_in(gt.Conv2d((2, 11, 7, width), (20, 11, 3, 3), padding=padding, bias=True))
    check(operator, {"variant": variant} | operator.variants[variant].probes()[0], gpu)


@pytest.mark.long
@pytest.mark.parametrize(("op", "variant"), [pair for pair in VARIANTS if "mma" not in pair[1]])
def test_wide_indices_are_right(op, variant, monkeypatch):
    monkeypatch.setattr(source, "NARROW_INDEX_LIMIT", 0)
    operator, config = draw_case(random.Random(f"wide {op} {variant}"), op, variant, TARGETS["v100"])
    assert "using index_t = long long;" in operator.render(config).source
    nvrtc.build(operator.render(config), TARGETS["v100"])
    check(operator, config)


def test_offsets_past_32_bits_reach_the_right_rows():
    operator = built_in(gt.Dense((2**26 + 3, 64), (5, 64)))
    kernel = operator.render(operator.default())
    # Pages that are never touched take no memory.
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    x, w, y = (np.frombuffer(mmap.mmap(-1, b.nbytes, flags), b.dtype).reshape(b.shape) for b in kernel.buffers)
    x[-3:], w[:] = np.arange(192).reshape(3, 64) % 7, np.arange(320).reshape(5, 64) % 5
    [launch] = kernel.launches
    HostModule(kernel.source, [launch.entry]).launch(
        launch, [x, w, y], blocks=range(launch.grid[0] - 1, launch.grid[0])
    )
    assert np.array_equal(y[-3:], x[-3:] @ w.T)


@pytest.mark.parametrize("seed", range(20))
def test_the_reference_agrees_with_pytorch(seed):
    torch = pytest.importorskip("torch")
    conv = draw_workload(random.Random(seed), "conv2d", "simt")
    inputs = {name: np.random.default_rng(seed).standard_normal(shape) for name, shape in conv.shapes.items()}
    x, w, y = (torch.from_numpy(inputs[name]) for name in "xwy")
    if conv.channels_last:
        x, w = x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1)
    top, left, bottom, right = conv.padding
    functional, bias = torch.nn.functional, torch.from_numpy(inputs["bias"]) if conv.bias else None
    y = functional.conv2d(
        functional.pad(x, (left, right, top, bottom)), w, bias, conv.stride, 0, conv.dilation, conv.groups
    )
    y = y.permute(0, 2, 3, 1) if conv.channels_last else y
    y = y + torch.from_numpy(inputs["residual"]) if conv.residual else y
    y = ACTIVATIONS[conv.activation].pytorch(functional, y)
    np.testing.assert_allclose(conv.reference(inputs), y.numpy(), atol=1e-10)


def test_smaller_shapes_keep_their_remainders():
    dense = gt.Dense((7, 5003, 4099), (3001, 4099)).smaller()
    assert (dense.rows, dense.features, dense.depth) == tuple(256 + n % 256 for n in (7 * 5003, 3001, 4099))
    conv = gt.Conv2d((32, 515, 57, 59), (700, 515, 3, 3), stride=2, padding=(1, 0, 2, 1))
    small = conv.smaller()
    assert small.flops < conv.flops / 10
    assert (
        (small.pixels - conv.pixels) % 256
        == (small.filters - conv.filters) % 256
        == (small.channels - conv.channels) % 64
        == 0
    )
    assert [size % 8 for size in small.output_size] == [size % 8 for size in conv.output_size]


def test_adjacent_axes_merge_and_accesses_are_16_bytes():
    operator = built_in(gt.BroadcastAdd((2, 7, 7, 144), (1, 1, 1, 144)))
    kernel = operator.render(operator.default())
    assert "SIZES[] = {144, 98}" in kernel.source
    traffic = inspect_kernel(kernel, TARGETS["v100"])[0]["traffic"]
    assert traffic["global_requests"] == 3 * 256 // 32 and traffic["global_sectors"] >= 15 * traffic["global_requests"]


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("dtype", "layout"), [(d, layout) for d in ("float32", "float16") for layout in ("NCHW", "NHWC")]
)
def test_the_main_loop_has_no_bank_conflicts(dtype, layout, seed):
    operator = built_in(gt.load_tasks("resnet18", dtype=dtype, layout=layout)[4].workload, "a100")
    config = operator.space().sample(random.Random(seed))
    figures = inspect_kernel(operator.render(config), TARGETS["a100"])
    assert sum(launch["traffic"]["shared_requests"] for launch in figures) > 0
    assert sum(launch["traffic"]["bank_conflicts"] for launch in figures) == 0, config


def test_spaces_hold_the_default_and_the_variants_that_suit():
    def variants(workload, target="v100"):
        operator = built_in(workload, target)
        space = operator.space()
        assert operator.default() in space and len(space.configs()) < 20_000
        return {config["variant"] for config in space.configs()}, space.knobs

    assert variants(gt.Dense((4, 1000), (1000, 1000), "float16"))[0] == {"gemv", "wmma", "volta"}
    names, knobs = variants(gt.Dense((512, 512), (512, 512), "float16"), "a100")
    assert names == {"wmma", "mma"} and max(knobs["stages"]) > 2
    assert max(variants(gt.Dense((512, 512), (512, 512)))[1]["stages"]) == 2
    assert "first_layer" in variants(gt.load_tasks("resnet18")[0].workload)[0]
    assert "volta_stem" in variants(gt.load_tasks("resnet18", dtype="float16")[0].workload)[0]
    assert variants(gt.Dense((512, 512), (512, 512), "bfloat16"), "t4")[0] == {"simt"}
    assert variants(gt.Dense((512, 512), (512, 512), precision="tf32"), "a100")[0] == {"simt", "mma"}
    assert {"winograd2", "winograd4", "winograd2_fused", "winograd4_fused"} < variants(
        gt.load_tasks("resnet18")[2].workload
    )[0]
    assert variants(gt.load_tasks("mobilenet_v2")[1].workload)[0] == {"depthwise"}


def test_the_roofline_counts_only_inputs_that_are_read():
    strided = built_in(gt.Conv2d((1, 8, 400, 400), (1, 8, 1, 1), stride=4))
    assert math.isclose(strided.roofline(), 4 * (9 * 100 * 100 + 8) / 900e9)


@pytest.mark.parametrize("variant", ["wmma", "volta"])
def test_inspect_says_that_it_cannot_count_wmmas_conflicts(variant):
    operator = built_in(gt.Dense((64, 64), (64, 64), "float16"))
    [launch] = inspect_kernel(operator.render(operator.default() | {"variant": variant}), TARGETS["v100"])
    assert any("WMMA" in note for note in launch["notes"]) == (variant == "wmma")
