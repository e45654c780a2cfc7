"""Calls a user's kernel that takes scalars or constants, fills several outputs, or works in place."""

import itertools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from gputune.core.errors import InputError, shown
from gputune.core.kernel import GIVEN, WRITTEN, Scalar
from gputune.library.call import Program


class FreeKernel:
    """Call it with the arguments that are not fixed, in the kernel's order or by name.

    A scalar that is left out has the value that it was tuned with, and an output that is left out is made. It returns
    the array that it writes, or a tuple of several.
    """

    def __init__(self, program: Program, fixed: Mapping[str, Any]) -> None:
        kernel = program.kernel
        self._buffers = {buffer.name: buffer for buffer in kernel.with_role(*GIVEN, "output")}
        self._scalars = {scalar.name: scalar for scalar in kernel.values}
        names = dict.fromkeys([*(name for launch in kernel.launches for name in launch.args), *self._buffers])
        taken = [name for name in names if name in self._buffers or name in self._scalars]
        if unknown := fixed.keys() - taken:
            raise InputError(f"the kernel has no argument {min(unknown)}; it takes {', '.join(taken)}")
        self._program = program
        self._fixed = dict(fixed)
        self._free = [name for name in taken if name not in fixed]

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        program, given = self._program, self._fixed | dict(zip(self._free, arguments, strict=False)) | named
        needed = [name for name, buffer in self._buffers.items() if buffer.role != "output"]
        if len(arguments) > len(self._free) or named.keys() - self._free[len(arguments) :] or needed - given.keys():
            raise InputError(
                f"this kernel is called with {', '.join(self._free)}; only scalars and outputs may be left out"
            )
        libraries = (program.libraries.of(name, given[name]) for name in self._buffers if name in given)
        library = next(libraries, program.libraries.native)
        passed = {name: _value(scalar, given.get(name, scalar.value)) for name, scalar in self._scalars.items()}
        arrays, used, spans = {}, {}, {}
        for name, buffer in self._buffers.items():
            if name not in given:
                given[name] = library.empty(buffer.shape, buffer.dtype)
            arrays[name] = _as_stored(given[name], buffer.dtype, buffer.shape)
            used[name], *spans[name] = program.usable(library, buffer, arrays[name])
        written = [name for name, buffer in self._buffers.items() if buffer.role in WRITTEN]
        for name in written:
            library.require_writable(arrays[name])
        for first, second in itertools.combinations(written, 2):
            is_copied = used[first] is not arrays[first] or used[second] is not arrays[second]
            if _share_memory(arrays[first], arrays[second]) if is_copied else _overlap(spans[first], spans[second]):
                raise InputError(f"{first} and {second} share memory, and the kernel may write both; pass a copy")
        # The kernel was checked on arrays that lie apart.
        for name, buffer in self._buffers.items():
            if buffer.role == "input" and any(_overlap(spans[name], spans[other]) for other in written):
                used[name] = library.empty(buffer.shape, buffer.dtype)
                library.copy(used[name], arrays[name])
            passed[name] = library.argument(used[name])
        program.launch(library, passed, repack=True)
        for name in (name for name in written if used[name] is not arrays[name]):
            library.copy(arrays[name], used[name])
        return tuple(given[name] for name in written) if written[1:] else given[written[0]]


def _overlap(first: Sequence[int], second: Sequence[int]) -> bool:
    return first[0] < second[1] and second[0] < first[1]


def _share_memory(*arrays: Any) -> bool:
    """For any strides. NumPy works it out from views of their addresses, which it never reads."""
    views = []
    for array in arrays:
        if hasattr(array, "data_ptr"):
            address, strides = array.data_ptr(), tuple(step * array.dtype.itemsize for step in array.stride())
        else:
            address, strides = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr, array.strides
        layout = {"shape": tuple(array.shape), "strides": strides, "typestr": f"V{array.dtype.itemsize}"}
        views.append(np.asarray(SimpleNamespace(__array_interface__=layout | {"data": (address, True), "version": 3})))
    return np.shares_memory(views[0], views[1])


def _as_stored(array: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    """The buffer for an array of structs has a last axis of bytes."""
    is_struct = dtype == "uint8" and getattr(getattr(array, "dtype", None), "kind", "") == "V"
    return array[..., None].view(dtype) if is_struct and (*array.shape, array.itemsize) == shape else array


def _value(scalar: Scalar, value: Any) -> Any:
    dtype = np.dtype(scalar.dtype)
    if scalar.dtype.startswith("V"):
        if isinstance(value, np.generic) and value.nbytes == dtype.itemsize:
            return np.frombuffer(np.asarray(value).tobytes(), dtype)[0]
    elif isinstance(value, int | float | complex | np.generic) and type(number := np.asarray(value).item()) is not str:
        if (
            dtype.kind in "iub"
            and isinstance(number, int)
            and np.array(number % 2**64, np.uint64).astype(dtype) == number
        ):
            return dtype.type(number)
        if dtype.kind == "c" or (dtype.kind not in "iub" and isinstance(number, int | float)):
            return dtype.type(number)
    raise InputError(f"{scalar.name} must be a scalar that {scalar.dtype} holds, not {shown(value)}")
