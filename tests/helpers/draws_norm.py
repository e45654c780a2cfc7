"""Seeded draws of norms."""

import gputune as gt

VARIANTS = ["rows"]
LENGTHS = (1, 2, 3, 7, 8, 12, 31, 64, 67, 130, 768, 1000, 2056, 4099)


def draw(rng, variant):
    kind, rows = rng.choice(["layer", "rms", "softmax"]), rng.choice([(), (1,), (3,), (2, 5), (37,)])
    eps = None if kind == "softmax" else rng.choice((None, None, 1e-12, 0.01))
    dtype = rng.choice(["float32", "float16", "bfloat16"])
    return gt.Norm((*rows, rng.choice(LENGTHS)), kind, dtype, eps=eps, residual=rng.random() < 0.5)


def draw_group_norm(rng):
    groups, size = rng.choice((1, 2, 3, 8, 32)), rng.choice([(), (1,), (7, 5), (8, 8), (130,), (3, 4, 6)])
    batch, channels, layout = (
        rng.choice((1, 3)),
        groups * rng.choice((1, 2, 3, 4, 10, 16)),
        rng.choice(["NCHW", "NHWC"]),
    )
    shape = (batch, *size, channels) if layout == "NHWC" else (batch, channels, *size)
    settings = {"eps": rng.choice((1e-5, 1e-6, 0.01)), "activation": rng.choice((None, "silu", "gelu", "relu"))}
    return gt.GroupNorm(shape, groups, rng.choice(["float32", "float16", "bfloat16"]), layout=layout, **settings)
