"""Calls a loaded kernel on the caller's arrays."""

import copy
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gputune.backend.gpu import PER_THREAD_STREAM
from gputune.core.errors import Error, InputError
from gputune.core.kernel import Buffer, Kernel, Launcher
from gputune.core.shapes import Shape
from gputune.core.trial import TrialError
from gputune.library.arrays import ArrayLibraries, ArrayLibrary

_with_constants = threading.Lock()  # two programs may have one module


@dataclass
class _Scratch:
    arguments: dict[str, Any]
    arrays: object  # what keeps them alive
    is_clear: bool = False  # its counters are known to be zero


class Program:
    """A loaded kernel, and the scratch buffers of each stream that has called it.

    A captured call gets scratch of its own, as graphs may replay at the same time on any streams.
    """

    def __init__(self, kernel: Kernel, launcher: Launcher, libraries: ArrayLibraries) -> None:
        self._describe(kernel)
        self._whole: Program | None = None
        self.launcher = launcher
        self.libraries = libraries
        self._dtypes: dict[tuple[ArrayLibrary, str], Any] = {}
        self._scratch: dict[tuple[ArrayLibrary, int, bool], _Scratch] = {}
        self._thread_scratch = threading.local()  # for per-thread default streams, which all have one handle
        self._has_scratch = bool(kernel.with_role("scratch", "packed"))
        # Two threads on one stream must not interleave launches that share scratch or constants.
        self._launching = _with_constants if kernel.uploading else threading.Lock()

    def _describe(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.inputs = {buffer.name: buffer for buffer in kernel.buffers if buffer.role == "input"}
        self._launches = (*kernel.uploading, *kernel.launches)
        self.output = kernel.output
        self.output_bytes = kernel.output.nbytes
        self._sizes = {buffer.name: buffer.nbytes for buffer in kernel.buffers}

    def at(self, sizes: Mapping[str, int], shapes: Mapping[str, Shape]) -> "Program":
        """For some sizes within the kernel's ranges. All of them share the module and the scratch."""
        program = copy.copy(self)
        program._describe(self.kernel.at(sizes, shapes))
        program._whole = self.whole
        return program

    @property
    def whole(self) -> "Program":
        """The one for all sizes that it comes from, or else itself."""
        return self._whole or self

    def address(self, library: ArrayLibrary, buffer: Buffer, array: Any) -> int:
        """Checks the array against the buffer. Returns 0 if the kernel cannot use it where it lies."""
        if (
            self.libraries.by_type.get(type(array)) is not library
            and self.libraries.of(buffer.name, array) is not library
        ):
            raise InputError(f"{buffer.name} must be a {library.name} array, like the others")
        dtype = self._dtypes.get((library, buffer.dtype))
        if dtype is None:
            dtype = self._dtypes[library, buffer.dtype] = library.dtype(buffer.dtype)
        if array.dtype != dtype or (array.shape != buffer.shape and not _lacks_ones(array.shape, buffer)):
            raise InputError(
                f"{buffer.name} must be {buffer.dtype} of shape {list(buffer.shape)}, "
                f"not {array.dtype} of shape {list(array.shape)}"
            )
        address = library.address(array)
        return 0 if address % buffer.alignment else address

    def usable(self, library: ArrayLibrary, buffer: Buffer, array: Any) -> tuple[Any, int, int]:
        """The array, or a copy if it is strided or misaligned, and the addresses that it spans."""
        address = self.address(library, buffer, array)
        if not address:
            array, source = library.empty(buffer.shape, buffer.dtype), array
            library.copy(array, source)
            address = library.address(array)
        return array, address, address + self._sizes[buffer.name]

    def allocate(self, library: ArrayLibrary, *roles: str) -> tuple[dict[str, Any], object]:
        """Launch arguments for new buffers with these roles, and what keeps them alive."""
        arrays = {b.name: library.empty(b.shape, b.dtype) for b in self.kernel.buffers if b.role in roles}
        return {name: library.argument(array) for name, array in arrays.items()}, arrays

    def launch(self, library: ArrayLibrary, arguments: dict[str, Any], repack: bool, compute: bool = True) -> None:
        stream, on_stream = library.stream()
        try:
            with self._launching, on_stream:
                scratch = self._scratch_on(library, stream, repack and compute) if self._has_scratch else None
                if scratch:
                    arguments.update(scratch.arguments)
                for launch in self._launches:
                    if not (repack if launch.once else compute):
                        continue
                    if scratch and scratch.is_clear and launch.clears:
                        continue
                    self.launcher(launch, [arguments[name] for name in launch.args])
                    if scratch and launch.clears:
                        scratch.is_clear = True
        except TrialError as error:
            raise Error(f"the kernel failed: {error}") from error

    def _scratch_on(self, library: ArrayLibrary, stream: int, with_packed: bool) -> _Scratch:
        kept: Any = vars(self._thread_scratch) if stream == PER_THREAD_STREAM else self._scratch
        kept, key = {} if library.is_capturing() else kept, (library, stream, with_packed)
        if key not in kept:
            kept[key] = _Scratch(*self.allocate(library, "scratch", *(["packed"] if with_packed else [])))
        scratch: _Scratch = kept[key]
        return scratch


def _lacks_ones(shape: Shape, buffer: Buffer) -> bool:
    """What broadcasts may leave out leading axes of size 1."""
    return buffer.name in ("w", "mask") and (1,) * (len(buffer.shape) - len(shape)) + tuple(shape) == buffer.shape


class BoundKernel:
    """A kernel with some inputs fixed. Call it with the others, in order or by name, and optionally `out`."""

    def __init__(self, program: Program, fixed: Mapping[str, Any]) -> None:
        if unknown := fixed.keys() - program.inputs.keys():
            raise InputError(f"the kernel has no input {min(unknown)}; it takes {', '.join(program.inputs)}")
        self.program = program
        self._free = {name: buffer for name, buffer in program.inputs.items() if name not in fixed}
        self._library = library = next((program.libraries.of(name, array) for name, array in fixed.items()), None)
        self._arguments: dict[str, Any] = {}
        self._spans: list[tuple[Any, int, int]] = []
        needed = {name for launch in program.kernel.launches if launch.once for name in launch.args}
        self._repacks = bool(needed)  # on every call, unless all that it reads is fixed
        if library is None:
            return
        self._spans = [program.usable(library, program.inputs[name], array) for name, array in fixed.items()]
        self._arguments = {name: library.argument(span[0]) for name, span in zip(fixed, self._spans, strict=True)}
        if needed and not needed & self._free.keys():
            packed, self._packed = program.allocate(library, "packed")
            self._arguments |= packed
            program.launch(library, dict(self._arguments), repack=True, compute=False)
            self._repacks = False
        library.wait()  # later calls may come on other streams

    def on(self, program: Program) -> "BoundKernel":
        """For one from its program's `at`. All sizes share the fixed inputs, and their repacks."""
        bound = copy.copy(self)
        bound.program = program
        bound._free = {name: bound.program.inputs[name] for name in self._free}
        return bound

    def __call__(self, *arrays: Any, out: Any = None, **named: Any) -> Any:
        program, free = self.program, self._free
        if named or len(arrays) != len(free):
            arrays = self._in_order(arrays, named)
        library = self._library or program.libraries.of("the input", arrays[0] if arrays else out)
        arguments, spans = self._arguments.copy(), self._spans.copy()
        for buffer, array in zip(free.values(), arrays, strict=True):
            span = program.usable(library, buffer, array)
            spans.append(span)
            arguments[buffer.name] = library.argument(span[0])

        output, result = program.output, out
        if out is not None:
            start = program.address(library, output, out)
            library.require_writable(out)
            end = start + program.output_bytes
            for _, first, last in spans:
                if first < end and start < last:
                    start = 0  # blocks would overwrite what others have yet to read
        if out is None or not start:
            result = library.empty(output.shape, output.dtype)
        arguments[output.name] = library.argument(result)
        program.launch(library, arguments, self._repacks)
        if out is None or result is out:
            return result
        library.copy(out, result)
        return out

    def _in_order(self, arrays: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        rest = list(self._free)[len(arrays) :]
        named = {name: array for name, array in named.items() if array is not None}
        if len(arrays) > len(self._free) or set(named) != set(rest):
            raise InputError(f"this kernel is called with {', '.join(self._free) or 'no inputs'}, and optionally out")
        return (*arrays, *(named[name] for name in rest))
