"""How a generated kernel's threads share its elements: one by one, in packs along a row, or in tiles of packs."""

from typing import NamedTuple

import numpy as np

from gputune.core.ranges import ceil_div
from gputune.core.symbols import Dim, divides, ends, formula, hinted, most_elements
from gputune.plan.generated.code import Code, Digit, Tensor
from gputune.plan.generated.lanes import WIDEST, Lanes, Steps, can_rewrite, is_step, run_of
from gputune.plan.generated.types import element_of

THREADS = 256
ITEMS = 4  # for each thread of a large kernel that has no packs, to keep loads in flight
LARGE = 2**17  # elements, from which on a kernel takes longer than its launch
FEWEST_THREADS = 2**15  # that tiles and reductions keep, rather than give each more lanes
LINE = 128  # bytes that neighbouring threads of a tile write
MOST_LANES = 32
FAR = 32  # a block that reads elements so far apart leaves sectors half used


class Sharing(NamedTuple):
    body: str  # of the kernel, which may read `count`
    count: Dim  # of the things that its blocks share
    most: int
    per_block: int
    has_packs: bool = False
    is_tiled: bool = False


def shared_out(tensor: Tensor, code: Code, value: str, place: str | None, team: int) -> Sharing:
    """`code` computes `value` for the element `own`."""
    element, most = element_of(tensor.dtype), most_elements(tensor.shape)
    result = f"{element.codec}::bits({value})" if element.codec else value
    is_large = most * max((ends(count)[1] for count in code.shared_counts), default=1) >= LARGE
    lines, terms = code.lines, 1
    if is_large and not place and can_rewrite(code):
        # The buffers that matter are those whose size is near that of the largest.
        sizes = {name: storage.nbytes for storage, (name, _) in code.parameters.items() if storage in code.itemsizes}
        heavy = {name for name, size in sizes.items() if 8 * size >= min(max(sizes.values()), tensor.nbytes * 2)}
        itemsize = max((n for each, n in code.itemsizes.items() if code.parameters[each][0] in heavy), default=1)
        if team == 1 and (packed := _in_packs(tensor, code, result, heavy, itemsize)):
            return packed
        if team > 1:
            terms = min(_run(count, min(WIDEST // itemsize, hinted(count) // team)) for count in code.shared_counts)
            lines = Lanes(code).over_terms(terms) if terms > 1 else lines
    items, teams = ITEMS if team == 1 and most >= 2 * LARGE else 1, THREADS // team
    body = ONE_BY_ONE.format(
        teams=teams,
        items=items,
        stored=element.stored,
        body="\n        ".join(lines),
        place=place or f"first + item * {teams}",
        is_placed=" && places[item] >= 0" * bool(place),
        result=result,
        gap="\n        " * bool(lines),
    )
    return Sharing(body, tensor.count, most, teams * items, terms > 1)


def _in_packs(tensor: Tensor, code: Code, result: str, heavy: set[str], read_itemsize: int) -> Sharing | None:
    itemsize, most = np.dtype(tensor.dtype).itemsize, most_elements(tensor.shape)
    widest = WIDEST // max(itemsize, read_itemsize)
    widest = min(widest, most // FEWEST_THREADS) if code.shared_counts else widest
    columns = _turning_stride(code, tensor.count, heavy)
    across, down = _run(tensor.count if columns is None else columns, widest), 1
    if columns is None:
        if across == 1:
            return None
        start, steps = ALONG_A_ROW.format(threads=THREADS, across=across), run_of(across)
        # Elements that are read one by one are better left to neighbouring threads.
        loads = _heavy_loads(Lanes(code), steps, heavy)
        if any(load and not any(is_step(step, 1) for step in load.values()) for load in loads):
            return None
        count, per_block = tensor.count, THREADS * across
    else:
        rows = tensor.count // columns
        down = _run(rows, min(WIDEST // read_itemsize, MOST_LANES // across, max(2, most // across // FEWEST_THREADS)))
        while across > 1 and down > 1 and not _is_read_in_packs(code, run_of(down, columns), heavy):
            down //= 2
        wide = min(32, LINE // (1 if down > 1 else 2) // (across * itemsize))
        while wide < THREADS and THREADS // wide * down >= 2 * ends(rows)[1]:
            wide *= 2
        tile = wide * across, THREADS // wide * down
        tiles = [(size + each - 1) // each for size, each in zip((columns, rows), tile, strict=True)]
        sizes = {"columns": columns, "rows": rows, "across": across, "down": down, "wide": wide}
        start = IN_A_TILE.format(**sizes, width=tile[0], height=tile[1])
        steps = run_of(across) | run_of(down, columns, across.bit_length() - 1)
        most = ceil_div(ends(columns)[1], tile[0]) * ceil_div(ends(rows)[1], tile[1])
        count, per_block = tiles[0] * tiles[1], 1
    lanes = Lanes(code)
    body = IN_PACKS.format(
        start=start,
        body="\n    ".join(lanes.over_results(steps)),
        pack=f"Pack<{element_of(tensor.dtype).stored}, {across}>",
        across=across,
        down=down,
        result=lanes.in_lane(result),
        stride=0 if columns is None else columns,
    )
    return Sharing(body, count, most, per_block, True, columns is not None)


def _run(size: Dim, most: int) -> int:
    """The largest power of two, up to `most`, that always divides the size."""
    return next(1 << power for power in reversed(range(max(1, most).bit_length())) if divides(1 << power, size))


def _heavy_loads(lanes: Lanes, own: Steps, heavy: set[str]) -> list[Steps]:
    return [steps for name, steps in lanes.follow(own).loads if name in heavy]


def _is_read_in_packs(code: Code, steps: Steps, heavy: set[str]) -> bool:
    loads = _heavy_loads(Lanes(code), steps, heavy)
    return any(all(is_step(found.get(bit), 2**bit) for bit in steps) for found in loads)


def _turning_stride(code: Code, count: Dim, heavy: set[str]) -> Dim | None:
    """Where neighbouring results read far apart: the distance between those that read neighbouring elements."""

    def steps(stride: Dim) -> list[Dim | None]:
        return [each.get(0, 0) for each in _heavy_loads(Lanes(code, span=1), {0: stride}, heavy)]

    apart = [step is not None and hinted(step) > 1 for step in steps(1)]
    strides = {formula(each.below): each.below for each in code.origins.values() if isinstance(each, Digit)}
    for stride in strides.values() if any(apart) else ():
        is_row = hinted(stride) >= FAR and divides(stride, count)
        if is_row and any(is_apart and is_step(step, 1) for is_apart, step in zip(apart, steps(stride), strict=True)):
            return stride
    return None


ONE_BY_ONE = """\
    const index_t member = threadIdx.x % TEAM, first = index_t(blockIdx.x) * ({teams} * {items}) + threadIdx.x / TEAM;
    {stored} results[{items}];
    index_t places[{items}];
    _Pragma("unroll") for (int item = 0; item < {items}; ++item) {{
        const index_t own = smaller<index_t>(first + item * {teams}, count - 1);{gap}{body}
        results[item] = {result}, places[item] = {place};
    }}
    _Pragma("unroll") for (int item = 0; item < {items}; ++item)
        store(y + places[item], results[item], member == 0 && first + item * {teams} < count{is_placed});"""

IN_PACKS = """\
    constexpr index_t member = 0;
{start}
    {body}
    {pack} results[{down}] = {{}};
    EACH({across} * {down} - 1) results[lane / {across}].set(lane % {across}, {result});
    EACH({down} - 1) store(y + start + lane * {stride}, results[lane]);"""

ALONG_A_ROW = """\
    const index_t start = (index_t(blockIdx.x) * {threads} + threadIdx.x) * {across};
    if (start >= count) return;"""

IN_A_TILE = """\
    const index_t tiles = ({columns} + {width} - 1) / {width};
    const index_t column = modulo(blockIdx.x, tiles) * {width} + threadIdx.x % {wide} * {across};
    const index_t row = quotient(blockIdx.x, tiles) * {height} + threadIdx.x / {wide} * {down};
    if (column >= {columns} || row >= {rows}) return;
    const index_t start = row * {columns} + column;"""
