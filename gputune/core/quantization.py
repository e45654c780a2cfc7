"""Weights of 4 or 8 bits: each is (code - zero) × scale, with a scale and a zero for each group along the depth."""

from typing import Any

import ml_dtypes
import numpy as np

from gputune.core.errors import InputError, one_of, whole_number
from gputune.core.shapes import Shape
from gputune.core.workload import Array

BITS = (4, 8)
GROUP = 128
ROW_MULTIPLE = 32  # codes, so that each row starts on 16 bytes


def checked_format(bits: Any, group: Any) -> tuple[int, int]:
    bits = whole_number("the bits of a weight", bits, 1)
    if whole_number("group", group, 8) % 8 or group > 2**24:
        raise InputError(f"group must be a multiple of 8, and at most 2^24, not {group}")
    return one_of("the bits of a weight", bits, BITS), int(group)


def packed_shapes(weight: Shape, bits: int, group: int) -> tuple[Shape, Shape]:
    """Of the codes in bytes, and of the pairs of a scale and a zero."""
    rows, depth = weight
    return (rows, -(-depth // ROW_MULTIPLE) * ROW_MULTIPLE * bits // 8), (rows, -(-depth // group), 2)


def pack(codes: Array, bits: int) -> Array:
    """Neighbours lie 16 bits apart in their word, so that one mask makes a pair of halves."""
    padded = np.pad(codes.astype(np.uint32), ((0, 0), (0, -codes.shape[1] % ROW_MULTIPLE)))
    words = np.bitwise_or.reduce(padded.reshape(len(codes), -1, 32 // bits) << shifts(bits), axis=2)
    return np.ascontiguousarray(words, "<u4").view(np.uint8)


def dequantize(packed: Array, scales: Array, bits: int, group: int, depth: int) -> Array:
    """In the dtype of the scales, rounded once."""
    words = np.ascontiguousarray(packed, np.uint8).view("<u4")
    codes = (words[..., None] >> shifts(bits) & 2**bits - 1).reshape(len(words), -1)[:, :depth]
    exact = np.float64 if scales.dtype == np.float64 else np.float32
    scale, zero = (scales[..., part].astype(exact)[:, np.arange(depth) // group] for part in (0, 1))
    return np.asarray((codes.astype(exact) - zero) * scale, scales.dtype)


def quantize(weight: Array, dtype: str, bits: int, group: int) -> tuple[Array, Array]:
    """The packed codes and the scales, by rounding to nearest. Each group's range takes in 0, which stays exact."""
    weight = np.asarray(weight, np.float64)
    if not np.isfinite(weight).all():
        raise InputError("a weight that is NaN or infinite cannot be quantized")
    starts, most = np.arange(0, weight.shape[1], group), 2**bits - 1
    low = np.minimum.reduceat(weight, starts, axis=1).clip(max=0)
    high = np.maximum.reduceat(weight, starts, axis=1).clip(min=0)
    # Rounded up, so that the codes cover the range; and never so small that a GPU would flush it to zero.
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    wanted = np.maximum((high - low) / most, max(float(limits.smallest_subnormal), 2.0**-126))
    scale = wanted.astype(dtype)
    scale = np.where(scale < wanted, np.nextafter(scale, limits.max), scale).astype(np.float64)
    zero, groups = np.rint(-low / scale), np.arange(weight.shape[1]) // group
    codes = np.clip(np.rint(weight / scale[:, groups]) + zero[:, groups], 0, most)
    return pack(codes, bits), np.stack([scale, zero], axis=2).astype(dtype)


def shifts(bits: int) -> Array:
    """The bit at which each code of a word starts."""
    index = np.arange(32 // bits, dtype=np.uint32)
    return index // 2 * np.uint32(bits) + index % 2 * 16
