"""The caller's arrays as the inputs and outputs of one run. They are used where they lie, if the kernels can."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gputune.backend.gpu import Gpu
from gputune.core.errors import InputError
from gputune.core.shapes import Shape
from gputune.library.arrays import ArrayLibrary
from gputune.library.loader import KernelLoader
from gputune.plan.plan import ALIGNED_BYTES, Port


def _is_numpy(array: Any, gpu: Gpu | None) -> bool:
    return isinstance(array, np.ndarray | np.generic) and not (gpu and gpu.holds(array))


def library_of(loader: KernelLoader, inputs: Mapping[str, Any], out: Mapping[str, Any]) -> ArrayLibrary | None:
    """The one whose stream a run goes to. None if it is given only NumPy inputs, which are copied."""
    arrays = {f"input {name!r}": array for name, array in inputs.items() if not _is_numpy(array, loader.gpu)}
    arrays |= {f"out {name!r}": array for name, array in out.items()}
    found = {loader.arrays.of(name, array): name for name, array in arrays.items()}
    if len(found) > 1:
        mixed = " and ".join(f"{name} is from {library.name}" for library, name in found.items())
        raise InputError(f"{mixed}, but a run takes one library's arrays, and goes to its current stream")
    return next(iter(found), None)


class Ports:
    """Any copies go to the current stream."""

    def __init__(self, loader: KernelLoader, library: ArrayLibrary) -> None:
        self._gpu, self._native, self._library = loader.gpu, loader.arrays.native, library
        self._kept: list[Any] = []  # until the run is queued
        self._inputs: list[range] = []
        self._out: dict[str, range] = {}
        self._late: list[tuple[Any, Any]] = []

    def input(self, port: Port, array: Any) -> int:
        if _dtype(array) != port.dtype:
            raise InputError(f"input {port.name!r} must be {port.dtype}, not {_dtype(array)}")
        if not math.prod(array.shape):
            return self._keep(self._native.empty((1,), "uint8"))
        if _is_numpy(array, self._gpu):
            return self._keep(self._native.put(np.asarray(array, order="C")))
        if (address := self._library.address(array)) and address % ALIGNED_BYTES == 0:
            self._inputs.append(range(address, address + array.nbytes))
            return address
        self._copy(copy := self._library.empty(tuple(array.shape), port.dtype), array)
        self._kept.append(copy)
        return self._library.address(copy)

    def output(self, port: Port, shape: Shape, out: Any) -> tuple[Any, int]:
        """The array for the caller, and where the kernels write. That is elsewhere if `out` is also an input."""
        library = self._library
        if out is not None and (_dtype(out), tuple(out.shape)) != (port.dtype, shape):
            raise InputError(
                f"out {port.name!r} must be {port.dtype} of shape {list(shape)}, "
                f"not {_dtype(out)} of shape {list(out.shape)}"
            )
        array = library.empty(shape, port.dtype) if out is None else out
        if not math.prod(shape):
            return array, self._keep(self._native.empty((1,), "uint8"))
        address = library.address(array)
        if out is None:
            return array, address
        if not address:
            raise InputError(f"out {port.name!r} must be contiguous, in C order")
        library.require_writable(out)
        span = range(address, address + out.nbytes)
        for name in (name for name, other in self._out.items() if _overlap(span, other)):
            raise InputError(f"out {name!r} and {port.name!r} overlap")
        self._out[port.name] = span
        if address % ALIGNED_BYTES or any(map(_overlap, itertools.repeat(span), self._inputs)):
            self._late.append((out, apart := library.empty(shape, port.dtype)))
            return out, library.address(apart)
        return out, address

    def finish(self) -> None:
        """Once the kernels are queued."""
        for out, apart in self._late:
            self._copy(out, apart)

    def _keep(self, array: Any) -> int:
        self._kept.append(array)
        return self._native.address(array)

    def _copy(self, to: Any, source: Any) -> None:
        if self._gpu and self._library is self._native and self._native.address(source):
            self._gpu.copy_bytes(to, source, source.nbytes)
        else:
            self._library.copy(to, source)


def by_name(out: Mapping[str, Any] | Sequence[Any] | None, names: Sequence[str]) -> dict[str, Any]:
    if isinstance(out, list | tuple) and len(out) == len(names):
        out = dict(zip(names, out, strict=True))
    if not isinstance(out := {} if out is None else out, Mapping) or out.keys() - set(names):
        raise InputError(f"out must be a list of arrays for the outputs {list(names)}, or a dict with some of them")
    return {name: array for name, array in out.items() if array is not None}


def _dtype(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop
