"""`lib.bind` for a workload with ranges: each call goes to the kernel that serves its sizes."""

import functools
from collections.abc import Mapping
from typing import Any

from gputune.core.errors import InputError
from gputune.core.ranges import Range
from gputune.core.shapes import Shape
from gputune.core.workload import Workload
from gputune.library.call import BoundKernel
from gputune.library.loader import KEPT_SIZES, KernelLoader


class RangedKernel:
    """Called like a BoundKernel."""

    def __init__(self, loader: KernelLoader, workload: Workload, fixed: Mapping[str, Any]) -> None:
        if varying := [
            name for name in fixed if any(isinstance(n, Range) for n in workload.input_shapes.get(name, ()))
        ]:
            raise InputError(f"{varying[0]} cannot be fixed, as its shape has a range")
        self._workload = workload
        self._free = [name for name in workload.input_shapes if name not in fixed]
        pieces = loader.catalog.pieces(workload)
        self._pieces = {piece: BoundKernel(loader.kernel(piece).program, fixed) for piece in pieces}
        self._by_shapes = functools.lru_cache(KEPT_SIZES)(self._for_shapes)

    def __call__(self, *arrays: Any, out: Any = None, **named: Any) -> Any:
        given = (*zip(self._free, arrays, strict=False), *named.items())
        shapes = tuple((name, tuple(getattr(array, "shape", ()))) for name, array in given)
        return self._by_shapes(shapes)(*arrays, out=out, **named)

    def _for_shapes(self, given: tuple[tuple[str, Shape], ...]) -> BoundKernel:
        ranks = {name: len(shape) for name, shape in self._workload.input_shapes.items()}
        sized = self._workload.fitted({name: (1,) * (ranks.get(name, 0) - len(shape)) + shape for name, shape in given})
        for piece, kernel in self._pieces.items():
            if not sized.ranges and piece.serves(sized):
                return kernel.on(kernel.program.at(sized.free_sizes(), sized.shapes))
        raise InputError(f"the shapes {dict(given)} lie outside {self._workload.describe()}")
