"""Seeded draws of attention."""

import gputune as gt

VARIANTS = ["simt", "volta", "mma", "split"]
DTYPES = {"volta": ["float16", "bfloat16"], "mma": ["float16", "bfloat16"]}
LENGTHS = (1, 2, 7, 16, 31, 33, 64, 67, 130)
HEAD_SIZES = (1, 3, 8, 12, 22, 32, 40, 64, 64, 67, 80, 128, 200, 255, 256)


def draw(rng, variant):
    dtype = rng.choice(DTYPES.get(variant, ["float32", "float32", "float16", "bfloat16"]))
    size, layout = rng.choice(HEAD_SIZES), rng.choice(("heads", "heads", "rows", "joined"))
    batch, key_heads, group = rng.choice((1, 1, 2)), rng.choice((1, 2)), rng.choice((1, 1, 2, 3))
    queries, keys = rng.choice(LENGTHS), rng.choice(LENGTHS)
    if variant == "split":
        queries, keys = rng.choice((1, 1, 2, 3, 5)), rng.choice((*LENGTHS, 257, 300))
    keys = queries if layout == "joined" else keys
    scores = (batch, key_heads * group, queries, keys)
    mask = [each if rng.random() < 0.65 else 1 for each in scores] if rng.random() < 0.6 else None
    return gt.Attention(
        (*scores[:3], size),
        (batch, key_heads, keys, size),
        rng.random() < (0.2 if variant == "split" else 0.5),
        mask,
        dtype,
        mask_kind=rng.choice(("boolean", "added", "added_float32")),
        scale=rng.choice((None, None, None, None, 1.0, -0.3, 0.0)),
        layout=layout,
        merged=rng.random() < 0.5,
        reads_length=bool(mask) and layout != "joined" and sum(scores) % 2 == 0,
    )
