"""The knobs of main_loop.cuh, and the rules that say which configs are valid and which have a chance."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from gputune.core.ranges import Size, ceil_div
from gputune.core.space import Config
from gputune.templates.cores.product import Product, loaded, padded
from gputune.templates.cores.tiling import Tiling, slice_threads
from gputune.templates.cores.writer import WRITES, request_pattern
from gputune.templates.variant import Rule, widest

SPLITS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32)  # the V100's 80 SMs want multiples of 5
MOST_REGISTERS = 240  # for a default, by the guess: the compiler takes a few more
SPLIT_REGISTERS = 16  # and more again to add up the shares of a split


def loop_knobs(product: Product, is_whole_layer: bool = True) -> dict[str, Sequence[Any]]:
    """A product that is not a whole layer has no epilogue, and is not split."""
    core = product.core
    return {
        "block_m": core.block_sizes,
        "block_n": core.block_sizes,
        "write": WRITES if is_whole_layer else WRITES[:1],
        "warp_m": core.warp_sizes,
        "warp_n": core.warp_sizes,
        **core.own_knobs,
        "split_warps": (1, 2, 4, 8) if is_whole_layer else (1,),
        "block_k": core.depths(product.dtype),
        "vector": [width for width in product.dtype.vector_widths if width * core.stored_bytes(product.dtype) <= 16],
        "split_k": SPLITS if is_whole_layer else (1,),
        "stages": (1, 2, 3, 4),  # 2 prefetches through registers; more use cp.async
        "ahead": (1, 2),  # the tiles that wait in registers
        "early": (0, 1) if core.reads_ahead else (0,),
        "tail": (0, 1) if is_whole_layer else (0,),
        "swizzle": (1, 8),
    }


def loop_defaults(product: Product) -> Iterator[Config]:
    """A few sound configs, not all valid: each of the core's tiles, whole or split along K to fill the GPU."""
    sms, vector = product.target.sms, _widest_vector(product)
    # cp.async pays only where it moves wide pieces.
    can_copy = _can_copy(product, vector) and min(product.vectors(vector, 3)) * product.itemsize >= 8
    for tiles in product.core.default_tiles(product.dtype):
        blocks, steps = product.blocks(tiles["block_m"], tiles["block_n"]), product.k // tiles["block_k"]
        most = min(steps // 2, product.k // 128)
        splits = {
            max(n for n in SPLITS if n == 1 or (n <= most and blocks * n <= waves * sms)) for waves in (0, 1, 2, 4)
        }
        write = "rows" if product.output.run % 4 else "registers"
        warp = tiles["warp_m"], tiles["warp_n"], tiles.get("split_warps", 1)
        for split in sorted(splits):
            is_light = tiles["warp_m"] * tiles["warp_n"] <= 1024 and blocks * split <= 2 * sms and steps > 2 * split
            pipeline = {"stages": 3} if can_copy and steps >= 3 * split else {"stages": 2, "ahead": 1 + is_light}
            swizzle = 8 if _swizzle_matters(product, tiles["block_m"], tiles["block_n"]) else 1
            if pipeline["stages"] == 2 and _early_pays(product, *warp, tiles["block_k"], split):
                pipeline = {"stages": 2, "early": 1}
            config = tiles | pipeline | {"vector": vector, "split_k": split, "swizzle": swizzle, "write": write}
            if Tiling(product, config).registers + SPLIT_REGISTERS * (split > 1) <= MOST_REGISTERS:
                yield config


def loop_plainest(product: Product) -> Config:
    """Elements are loaded one by one, and nothing is prefetched or split."""
    return product.core.default_tiles(product.dtype)[0] | {"vector": 1, "stages": 1, "split_k": 1, "swizzle": 1}


def loop_probes(product: Product, is_whole_layer: bool = True) -> list[Config]:
    """Each kind of pipeline, split and writing, on blocks that are and are not square."""
    knobs = ("block_m", "block_n", "block_k", "vector", "stages", "ahead", "swizzle", "split_k", "split_warps", "write")
    rows = (
        (32, 32, 16, 1, 1, 1, 1, 1, 1, "registers"),
        (64, 128, 32, 4, 2, 1, 8, 3, 1, "rows"),
        (128, 64, 32, 4, 2, 2, 1, 1, 2, "images" if product.output.rows_follow else "registers"),
        (64, 32, 32, 2, 4, 1, 1, 3, 1, "registers"),
    )
    warp = {"warp_m": 32, "warp_n": 32} | ({"thread_m": 8, "thread_n": 4} if product.core.own_knobs else {})
    plain: Config = {} if is_whole_layer else {"split_k": 1, "split_warps": 1, "write": "registers"}
    return [warp | dict(zip(knobs, values, strict=True)) | plain for values in rows]


def loop_rules(product: Product) -> list[Rule]:
    core, target = product.core, product.target

    def warps_fill(block: int, warp: int) -> bool:
        return block % warp == 0 and (block // warp).bit_count() == 1

    def has_threads(block_m: int, block_n: int, warp_m: int, warp_n: int, split_warps: int) -> bool:
        return slice_threads(block_m, block_n, warp_m, warp_n) * split_warps <= 512

    def images_fit(block_n: int, write: str) -> bool:
        return write != "images" or product.holds_images(block_n)

    def room(block_m: int, block_n: int) -> int:
        return target.shared_per_block - product.scale_bytes(block_m, block_n)

    def has_tail(block_m: int, block_n: int, write: str, split_k: int, tail: int) -> bool:
        if not tail:
            return True
        blocks = product.blocks(block_m, product.step_n(block_n, write))
        return split_k > 1 and not isinstance(blocks, Size) and blocks > target.sms and blocks % target.sms > 0

    def stages_fit(block_m: int, block_n: int, block_k: int, vector: int, stages: int) -> bool:
        return product.stage_bytes(block_m, block_n, block_k, vector, stages) * stages <= room(block_m, block_n)

    def sums_fit(block_m: int, block_n: int, write: str, split_warps: int) -> bool:
        gathered = (write != "registers") * (4 * block_m * (block_n + 4) + 16 * core.staging_bytes)
        return max(gathered, (split_warps - 1) * 4 * block_m * block_n) <= room(block_m, block_n)

    has_pairs: list[Rule] = [lambda thread_n: thread_n % 2 == 0] if product.output.gated and core.own_knobs else []
    return [
        *has_pairs,
        lambda block_m, warp_m: warps_fill(block_m, warp_m),
        lambda block_n, warp_n: warps_fill(block_n, warp_n),
        lambda warp_m, warp_n: warp_m * warp_n <= 32 * 128,
        lambda split_warps, block_k: block_k >= split_warps * core.depths(product.dtype)[0],
        lambda stages, ahead: ahead == 1 or stages == 2,
        lambda vector, stages: stages <= 2 or _can_copy(product, vector),
        lambda stages, ahead, early: not early or (stages, ahead) == (2, 1),
        *(has_threads, has_tail, images_fit, stages_fit, sums_fit),
        *core.rules(),
    ]


def loop_pruning(product: Product) -> list[Rule]:
    return [*_tile_pruning(product), *_pipeline_pruning(product), *product.core.pruning()]


def _tile_pruning(product: Product) -> list[Rule]:
    sms = product.target.sms
    fills_gpu = product.blocks(128, 128) >= 4 * sms

    def covered(size: int, block: int, step: int) -> int:
        return ceil_div(size, step) * block

    def little_padding(block_m: int, block_n: int, write: str) -> bool:
        sides = ((product.m, block_m, block_m), (product.n, block_n, product.step_n(block_n, write)))
        return all(block == 16 or covered(size, block, step) <= 1.5 * max(size, 22) for size, block, step in sides)

    def odd_tile_pays(block_m: int, block_n: int, write: str) -> bool:
        # Along one side at most, and where it wastes little, and hardly more than the next power of two.
        sides = ((product.m, block_m, block_m), (product.n, block_n, product.step_n(block_n, write)))
        odd = [(size, block, step) for size, block, step in sides if block != padded(block)]
        return len(odd) <= 1 and all(
            covered(size, block, step)
            <= min(1.25 * size, 1.03 * covered(size, padded(block), step if step < block else padded(block)))
            for size, block, step in odd
        )

    def tile_suits_size(block_m: int, block_n: int) -> bool:
        # Small tiles only pay while large ones would leave SMs idle.
        smallest = min(48, product.m) * min(64, product.n) if fills_gpu else 0
        return smallest <= block_m * block_n <= 128 * 256 and max(block_m, block_n) <= 8 * min(block_m, block_n)

    def write_suits_output(block_n: int, write: str) -> bool:
        use, _ = request_pattern(product, "registers", block_n, widest(product.output.run, 4), (4, 4))
        # Whole images are written better, unless they take more blocks.
        as_few = ceil_div(product.n, product.step_n(block_n, "images")) == ceil_div(product.n, block_n)
        if write == "rows" and product.holds_images(block_n) and as_few:
            return False
        return use > 0.3 if write == "registers" else use < 0.8

    def sound_block(block_m: int, block_n: int, warp_m: int, warp_n: int, split_warps: int) -> bool:
        threads = slice_threads(block_m, block_n, warp_m, warp_n) * split_warps
        squarish = max(warp_m, warp_n) <= (4 if max(warp_m, warp_n) > 64 else 2) * padded(min(warp_m, warp_n))
        has_room = product.parts == 1 or warp_m * warp_n <= 80 * 32  # for the fragments of both parts
        return (64 if block_m * block_n > 512 else 32) <= threads <= 256 and squarish and has_room

    def slices_fill_gpu(block_m: int, block_n: int, split_warps: int, split_k: int) -> bool:
        return split_warps == 1 or product.blocks(block_m, block_n) * split_k <= (3 if split_warps < 8 else 1) * sms

    return [
        little_padding,
        odd_tile_pays,
        tile_suits_size,
        write_suits_output,
        sound_block,
        slices_fill_gpu,
        lambda block_m, block_n, swizzle: swizzle == 1 or _swizzle_matters(product, block_m, block_n),
    ]


def _pipeline_pruning(product: Product) -> list[Rule]:
    core, sms, full_vector = product.core, product.target.sms, _widest_vector(product)
    depths = core.depths(product.dtype)

    def staged_words(block_m: int, block_n: int, block_k: int, threads: int) -> float:
        return sum(
            loaded(rows, operand) * block_k / threads * (product.itemsize / 4 if operand.run % 2 == 0 else 1)
            for rows, operand in ((block_m, product.a), (block_n, product.b))
        )

    def light_staging(block_m: int, block_n: int, warp_m: int, warp_n: int, split_warps: int, block_k: int) -> bool:
        threads = slice_threads(block_m, block_n, warp_m, warp_n) * split_warps
        return staged_words(block_m, block_n, block_k, threads) <= core.most_staged_words(warp_m * warp_n // 32)

    def depth_suits_size(split_warps: int, block_k: int) -> bool:
        even = block_k == depths[0] or ceil_div(product.k, block_k) * block_k <= 1.25 * product.k
        return even and block_k // split_warps < depths[-1]

    def wide_accesses(
        block_m: int, block_n: int, warp_m: int, warp_n: int, split_warps: int, block_k: int, vector: int
    ) -> bool:
        # Narrower vectors only pay where a tile is too small to give each thread a wide one.
        share = min(block_m, block_n) * block_k // (slice_threads(block_m, block_n, warp_m, warp_n) * split_warps)
        return vector == full_vector or (vector == full_vector // 2 and share < full_vector and split_warps == 1)

    def split_fills_gpu(block_m: int, block_n: int, block_k: int, split_k: int, tail: int) -> bool:
        blocks, tiles = product.blocks(block_m, block_n), ceil_div(product.k, block_k * split_k)
        if tail:
            # It must shorten the whole launch, with shares that are long enough to pay for their merging.
            last_wave = ceil_div(blocks % sms * split_k, sms) / split_k
            return split_k <= 4 and tiles * block_k >= 256 and 1 - last_wave >= 0.04 * ceil_div(blocks, sms)
        even = tiles * block_k * split_k <= 1.15 * product.k
        # One block adds up all of a tile's shares, and a grid far too small for the GPU had better be split.
        short_tail = split_k * block_m * block_n <= 2**16
        enough = blocks * split_k * 2 >= min(sms, product.blocks(32, 32) * ceil_div(product.k, 128))
        waves = blocks * split_k / sms
        level = waves <= 1 or (waves <= 5 and waves >= 0.85 * math.ceil(waves))
        return enough and (split_k == 1 or (even and short_tail and level and tiles * block_k >= 32))

    def stages_suit_depth(block_k: int, stages: int, split_k: int) -> bool:
        tiles = ceil_div(product.k, block_k * split_k)
        return tiles <= 2 if stages == 1 else tiles >= stages

    def ahead_suits_grid(
        block_m: int, block_n: int, warp_m: int, warp_n: int, split_warps: int, block_k: int, split_k: int, ahead: int
    ) -> bool:
        # Only where too few warps share an SM to hide a round trip behind each other's work.
        if ahead == 1:
            return True
        threads = slice_threads(block_m, block_n, warp_m, warp_n) * split_warps
        few_warps = product.blocks(block_m, block_n) * split_k * threads <= 512 * sms
        light = warp_m * warp_n // 32 + 2 * staged_words(block_m, block_n, block_k, threads) <= (
            128 if core.on_tensor_cores else 64
        )
        return few_warps and light and product.k > 2 * block_k * split_k

    def early_suits_loop(warp_m: int, warp_n: int, split_warps: int, block_k: int, split_k: int, early: int) -> bool:
        return not early or _early_pays(product, warp_m, warp_n, split_warps, block_k, split_k)

    return [
        early_suits_loop,
        light_staging,
        depth_suits_size,
        wide_accesses,
        split_fills_gpu,
        stages_suit_depth,
        ahead_suits_grid,
    ]


def _early_pays(product: Product, warp_m: int, warp_n: int, split_warps: int, block_k: int, split_k: int) -> bool:
    """It costs a step of arithmetic and a tile of loads, which only a long loop of heavy steps wins back."""
    is_heavy = product.core.reads_ahead and warp_m * warp_n >= (1024 if product.is_scaled else 2048)
    return is_heavy and split_warps == 1 and product.k >= 4 * block_k * split_k


def _can_copy(product: Product, vector: int) -> bool:
    """With cp.async, which more than 2 stages need."""
    unchanged = product.core.stored_bytes(product.dtype) == product.itemsize and not (
        product.b.bits or product.is_scaled
    )
    return product.target.capability >= 80 and unchanged and min(product.vectors(vector, 3)) * product.itemsize >= 4


def _swizzle_matters(product: Product, block_m: int, block_n: int) -> bool:
    several = product.m > block_m and product.n > 4 * block_n and product.blocks(block_m, block_n) > product.target.sms
    return several and (product.a.elements + product.b.elements) * product.itemsize > product.target.l2_bytes


def _widest_vector(product: Product) -> int:
    most = 16 // product.core.stored_bytes(product.dtype)
    return max(widest(operand.run, most) for operand in (product.a, product.b))
