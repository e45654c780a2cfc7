"""Seeded draws of norms."""

import gputune as gt

VARIANTS = ["rows"]
LENGTHS = (1, 2, 3, 7, 8, 12, 31, 64, 67, 130, 768, 1000, 2056, 4099)


def draw(rng, variant):
    kind, rows = rng.choice(["layer", "rms", "softmax"]), rng.choice([(), (1,), (3,), (2, 5), (37,)])
    eps = None if kind == "softmax" else rng.choice((None, None, 1e-12, 0.01))
    dtype = rng.choice(["float32", "float16", "bfloat16"])
    return gt.Norm((*rows, rng.choice(LENGTHS)), kind, dtype, eps=eps, residual=rng.random() < 0.5)
