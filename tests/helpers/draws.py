"""Seeded draws of awkward workloads, and of any valid config for them."""

import inspect
import random
from dataclasses import replace

import draws_attention
import draws_norm

import gputune as gt
from gputune.core.activation import ACTIVATIONS
from gputune.core.shapes import filter_shape, image_shape
from gputune.core.target import TARGETS
from gputune.templates.built_in import BuiltInKernel

SIZES = (1, 2, 3, 4, 7, 8, 13, 16, 24, 31, 32, 40, 64, 67, 72, 130)
VARIANTS = [
    *(("dense", name) for name in ("simt", "wmma", "volta", "mma", "gemv", "tensor_gemv")),
    *(("conv2d", core + suffix) for core in ("simt", "wmma", "volta", "mma") for suffix in ("", "_repacked")),
    *(
        ("conv2d", name)
        for name in ("volta_turned", "mma_turned", "depthwise", "first_layer", "volta_stem", "mma_stem")
    ),
    *(("conv2d", f"winograd{tile}{suffix}") for tile in (2, 4) for suffix in ("", "_fused")),
    ("broadcast_add", "elementwise"),
    ("broadcast_add", "ranged"),
    ("pool2d", "teams"),
    ("projection", "gemv"),
    ("projection", "tensor_gemv"),
    *(("matmul", name) for name in ("simt", "wmma", "volta", "mma")),
    *(("attention", name) for name in draws_attention.VARIANTS),
    *(("norm", name) for name in draws_norm.VARIANTS),
    ("group_norm", "slabs"),
]
FLOAT32, FLOAT16, BFLOAT16, TF32 = ("float32", None), ("float16", None), ("bfloat16", None), ("float32", "tf32")
PLAIN = [FLOAT32, FLOAT16, BFLOAT16]
SPLIT = "float32", "split"
TYPES = {"simt": [FLOAT32, FLOAT32, BFLOAT16], "mma": [FLOAT16, BFLOAT16, TF32, SPLIT], "mma_stem": [FLOAT16, BFLOAT16]}
TYPES["volta"] = [FLOAT16, BFLOAT16, SPLIT]
TYPES |= dict.fromkeys(("wmma", "tensor_gemv", "volta_stem"), (FLOAT16,)) | dict.fromkeys(
    ("winograd2", "winograd4"), (FLOAT32,)
)


def draw_workload(rng, op, variant):
    if op in ("attention", "norm"):
        return (draws_attention if op == "attention" else draws_norm).draw(rng, variant)
    if op == "group_norm":
        return draws_norm.draw_group_norm(rng)
    if op == "matmul":
        return draw_matmul(rng, *rng.choice(TYPES[variant]))
    dtype, precision = rng.choice(
        TYPES.get(variant.removesuffix("_repacked").removesuffix("_turned").partition("_fused")[0], PLAIN)
    )
    activation = rng.choice(list(ACTIVATIONS))
    epilogue = {"dtype": dtype, "bias": rng.random() < 0.5, "residual": rng.random() < 0.5, "activation": activation}
    epilogue["precision"] = precision
    if op == "broadcast_add":
        shape = [rng.choice(SIZES[:9]) for _ in range(rng.randrange(5))]
        a, b = ([size if rng.random() < 0.65 else 1 for size in shape] for _ in "ab")
        return gt.BroadcastAdd(a, b[rng.randrange(len(b) + 1) // 2 :], dtype, activation)
    if op == "pool2d":
        return draw_pool(rng, dtype)
    if op == "projection":
        return draw_projection(rng, variant, epilogue)
    if variant == "tensor_gemv":
        depth, form = 8 * rng.choice(SIZES), {"weight_bits": rng.choice((4, 8)), "group": rng.choice((8, 24, 32, 128))}
        return gt.Dense((rng.randint(1, 16), depth), (rng.choice(SIZES), depth), **epilogue, **form)
    if op == "dense":
        rows = (rng.randint(1, 16),) if variant == "gemv" else rng.choice([(), (2, 5), *((size,) for size in SIZES)])
        depth = rng.choice((*SIZES, 256, 257, 1000))
        return gt.Dense((*rows, depth), (rng.choice(SIZES), depth), **epilogue)

    window, stride, dilation = (
        [rng.choice(values) for _ in "hw"] for values in ((1, 1, 2, 3, 3, 5), (1, 1, 2, 3), (1, 1, 2))
    )
    padding = [rng.randrange(4) for _ in range(4)] if rng.random() < 0.7 else [0] * 4
    groups, channels, filters = rng.choice((1, 1, 2, 3)), rng.choice(SIZES[:12]), rng.choice(SIZES[:14])
    if rng.random() < 0.2:
        window, stride, padding = [1, 1], [1, 1], [0] * 4
    if variant == "depthwise":
        groups, channels, filters = rng.choice(SIZES[1:11]), 1, rng.choice((1, 1, 1, 2))
    elif variant == "first_layer":
        groups, channels = 1, rng.randint(1, 4)
    elif variant.endswith("stem"):
        groups, channels, dilation = 1, rng.randint(1, 4), [1, 1]
    elif variant.startswith("winograd"):
        groups, window, stride, dilation = 1, [3, 3], [1, 1], [1, 1]
    size = [max(rng.choice(SIZES[:8]), (window[i] - 1) * dilation[i] + 1 - padding[i] - padding[i + 2]) for i in (0, 1)]
    layout = "NCHW" if variant.endswith(("repacked", "turned")) else rng.choice(["NCHW", "NHWC"])
    x, w = (
        image_shape(layout, rng.randint(1, 3), groups * channels, size),
        filter_shape(layout, groups * filters, channels, window),
    )
    return gt.Conv2d(x, w, stride, padding, dilation, groups, layout, **epilogue)


def draw_projection(rng, variant, form):
    form["eps"] = rng.choice((None, 1e-5, 0.5))
    depth = rng.choice((*SIZES, 125)) * (8 if form["eps"] or variant == "tensor_gemv" else 1)
    form |= {"weight_bits": rng.choice((4, 8)), "group": rng.choice((8, 24, 128))} if rng.random() < 0.4 else {}
    parts = [rng.choice(SIZES) for _ in range(rng.randint(1, 3))]
    if rng.random() < 0.5:
        heads, size = rng.randint(1, 3), rng.choice((2, 6, 16, 40))
        parts = [rng.randint(1, 3) * heads * size, heads * size, heads * size]
        form |= {"cache_shape": (heads, rng.choice(SIZES), size), "rotates": rng.random() < 0.7}
        form |= {"residual": False, "activation": None}
    elif rng.random() < 0.5:
        parts, form = parts[:1] * 2, form | {"gated": True, "residual": False}
    return gt.Projection((rng.choice((1, 1, 2, 3, 8)), depth), (sum(parts), depth), weight_parts=parts, **form)


def draw_matmul(rng, dtype, precision):
    batch, (m, k, n) = [rng.choice((1, 2, 3)) for _ in range(rng.randrange(4))], (rng.choice(SIZES) for _ in "mkn")
    a, b = ([size if rng.random() < 0.7 else 1 for size in batch[rng.randrange(2) :]] for _ in "ab")
    a, b = (*a, m, k) if rng.random() < 0.9 else (k,), (*b, k, n) if rng.random() < 0.9 else (k,)
    return gt.Matmul(a, b, dtype, precision)


def draw_forms(rng, dense):
    """A dense layer, gated or quantized or both."""
    gated, bits = rng.choice([(True, None), (False, 4), (False, 8), (True, 4)])
    if gated:
        dense = replace(dense, weight=(2 * dense.features, dense.depth), residual=False, gated=True)
    if not bits:
        return dense
    dtype = "float16" if dense.precision else dense.dtype  # quantized weights have no precision
    return replace(dense, dtype=dtype, precision=None, weight_bits=bits, group=rng.choice((8, 24, 32, 128)))


def draw_ranges(rng, workload, images=False):
    """With some of its free sizes as the highest of a range."""
    sizes, least = workload.free_sizes(), workload.least_sizes()
    sizes = {name: size for name, size in sizes.items() if images or name not in ("height", "width")}
    chosen = rng.sample(list(sizes), rng.randint(1, len(sizes))) if sizes else []
    return workload.within({name: gt.Range(rng.randint(least[name], sizes[name]), sizes[name]) for name in chosen})


def draw_pool(rng, dtype):
    kind, layout = rng.choice(["max", "average"]), rng.choice(["NCHW", "NHWC"])
    x = image_shape(layout, rng.randint(1, 3), rng.choice(SIZES[:11]), [rng.choice(SIZES[4:11]) for _ in "hw"])
    if rng.random() < 0.3:
        return gt.Pool2d(x, kind=kind, layout=layout, dtype=dtype)
    window, stride = ([rng.choice(values) for _ in "hw"] for values in ((1, 2, 3, 3, 4), (1, 2, 2, 3)))
    padding, dilation = [rng.randrange(taps) for taps in window * 2], rng.choice((1, 2)) if kind == "max" else 1
    settings = {"dilation": dilation, "count_include_pad": rng.random() < 0.5, "layout": layout, "dtype": dtype}
    return gt.Pool2d(x, window, stride, padding, kind, **settings)


def target_for(variant, preferred=TARGETS["a100"]):
    """Volta's variants are only drawn for a V100, though their source runs on later GPUs."""
    return TARGETS["v100"] if "volta" in variant else preferred


def draw_case(rng, op, variant, target, change=None):
    """Half of the configs come from the pruned space, and half from all that the rules allow."""
    workload = draw_workload(rng, op, variant)
    workload = change(rng, workload) if change else workload
    if variant == "volta" and getattr(workload, "weight_bits", None):
        workload = replace(workload, dtype="float16")  # it scales no quantized weights
    operator = BuiltInKernel(workload, target_for(variant, target))
    if (chosen := operator.variants.get(variant)) is None:
        return operator, None
    if rng.random() < 0.5 and (pruned := chosen.configs()):
        return operator, rng.choice(pruned)
    # Knob by knob, among the values that the rules allow so far.
    for _ in range(1000):
        config, rules = {}, [(rule, set(inspect.signature(rule).parameters)) for rule in chosen.rules()]
        for knob, values in chosen.knobs().items():
            due = [(rule, names) for rule, names in rules if knob in names and names <= {*config, knob}]
            tried = (config | {knob: value} for value in rng.sample(list(values), len(values)))
            config = next((c for c in tried if all(rule(**{n: c[n] for n in names}) for rule, names in due)), None)
            if config is None:
                break
        else:
            return operator, {"variant": variant} | chosen.brief(config)
    return operator, None


def takes_ranges(op, variant):
    variants = draw_workload(random.Random(0), op, variant).variants(TARGETS["a100"])
    return next(each.takes_ranges for each in variants if each.name == variant)
