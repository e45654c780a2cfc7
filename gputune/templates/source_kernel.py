"""SourceKernel: a CUDA file as its author wrote it, with NumPy arguments."""

import itertools
import math
import numbers
import random
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gputune.core.digest import digest_of
from gputune.core.errors import InputError, shown
from gputune.core.files import PathLike, typed_path
from gputune.core.kernel import CONSTANT, INOUT, USERS_FILE, Buffer, Kernel, Launch, Scalar, identifier
from gputune.core.macros import KNOBS, defines
from gputune.core.space import Config, Space
from gputune.core.versions import version
from gputune.core.workload import Array
from gputune.templates.expected import Expected, as_buffer, is_all_nan, widened
from gputune.templates.function_text import text_of
from gputune.templates.host_code import without_host_code
from gputune.templates.tunable import Case
from gputune.templates.user import Template, UserKernel
from gputune.templates.user_source import Inliner, folders_of, line_mark, only_code, read_source, split_flags

# As nvcc compiles: as C++17, with denormals, and with the mathematics that it includes by itself.
FLAGS = ("--device-as-default-execution-space",)
# A file that was written for Kernel Tuner tests that name to leave its knobs undefined.
PREAMBLE = USERS_FILE + "#define kernel_tuner 1\n#include <math.h>\n"

Geometry = Callable[[Config], Any] | int | tuple[int, ...]


class SourceKernel(Template):
    """A kernel in a file, whose knobs are macros. docs/own-kernels.md describes the arguments.

    `arguments` has NumPy arrays and scalars by name, in the kernel's order. `reference` gets them, and gives the right
    value of each array that the kernel writes.
    """

    def __init__(
        self,
        file: PathLike,
        entry: str,
        space: Space | Mapping[str, Iterable[Any]],
        arguments: Mapping[str, Any],
        *,
        grid: Geometry,
        block: Geometry,
        reference: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
        include: Iterable[PathLike] = (),
        constants: Mapping[str, Array] | None = None,
        shared_bytes: Callable[[Config], int] | int = 0,
        default: Config | None = None,
        flags: Iterable[str] | None = (),
        rtol: float | None = None,
        atol: float | None = None,
        flops: float = 0,
        bytes_moved: float = 0,
        name: str | None = None,
    ) -> None:
        caller = Path(sys._getframe(1).f_code.co_filename).parent
        self._entry = Launch(entry, (1,), (1,), ()).entry
        self._geometry = grid, block, shared_bytes
        self.space = space if isinstance(space, Space) else Space(space)
        for knob in self.space.knobs:
            identifier("a knob, which becomes a macro,", knob)
        options, folders = split_flags(flags)
        self._flags = (*FLAGS, *options)
        path, text = _read(file, [*folders_of(include or ()), *folders_of(folders)], caller)
        self._file, self._place = path.name, _place(path)
        spelt = (value for values in self.space.knobs.values() for value in values if isinstance(value, str | tuple))
        self._source = without_host_code(text, [entry, *options, *map(str, spelt)])
        self._parameters = _template_parameters(self._source)
        self.default = _first_config(self.space) if default is None else default
        self.rtol, self.atol, self.flops, self.bytes_moved = rtol, atol, flops, bytes_moved  # type: ignore[assignment]

        self._arrays, self._scalars = _split(arguments, constants or {})
        self._args = tuple(arguments)
        self._answers = None if reference is None else self._answered(reference, constants or {})
        self._reference_text = reference and text_of(reference)
        self._geometry_text = tuple(map(text_of, self._geometry))
        written = self._arrays if self._answers is None else self._answers
        _require_apart({name: arguments[name] for name in self._args if name in self._arrays}, written)
        roles = dict.fromkeys(written, INOUT) | dict.fromkeys(constants or (), CONSTANT)
        stored = {name: as_buffer(array) for name, array in self._arrays.items()}
        self._buffers = tuple(
            Buffer(name, a.dtype.name, a.shape, roles.get(name, "input")) for name, a in stored.items()
        )
        self._values = tuple(Scalar.of(*item) for item in self._scalars.items())

        # One file at two sizes is two workloads, whose records lie side by side.
        self._layer = name or re.sub(r"\W+", "_", entry).strip("_")[:150]
        sizes = [each for each in self._values if "int" in each.dtype]
        digest = digest_of((self._file, entry, [(b.dtype, b.shape) for b in self._buffers], sizes), 10)
        self.name = identifier("a kernel's name", name or f"{self._layer}_{digest}")
        self._is_named = name is not None
        UserKernel.require_valid(self, "bytes_moved")

    def __repr__(self) -> str:
        return f"SourceKernel({self._file!r}, {self._entry!r})"

    def render(self, config: Config) -> Kernel:
        grid, block, shared_bytes = (_whole(each(dict(config)) if callable(each) else each) for each in self._geometry)
        # A knob that is a template's parameter is defined last, for the entry alone.
        early, late = ({k: v for k, v in config.items() if (k in self._parameters) == last} for last in (False, True))
        source = PREAMBLE + line_mark(1, KNOBS) + defines(early) + self._source + defines(late)
        launch = Launch(self._entry, grid, block, self._args, shared_bytes)
        return Kernel(source, self._buffers, (launch,), self._flags, values=self._values)

    def _answered(self, reference: Callable[[dict[str, Any]], Any], constants: Mapping[str, Array]) -> dict[str, Any]:
        """None stands for an array that is written, and not checked."""
        if not callable(reference):
            raise InputError(f"reference must be a function of the arguments, not {shown(reference)}")
        try:
            answers = reference({name: widened(value) for name, value in (self._arrays | self._scalars).items()})
        except Exception as error:
            raise InputError(f"the reference of {self._entry} raised {type(error).__name__}: {error}") from error
        arrays = [name for name in self._arrays if name not in constants]
        if not isinstance(answers, Mapping) or answers.keys() - arrays or all(a is None for a in answers.values()):
            got = list(answers) if isinstance(answers, Mapping) else type(answers).__name__
            raise InputError(
                f"the reference of {self._entry} must give a dict with values for some of {arrays}, not {got}"
            )
        given = {n: UserKernel.shaped(n, a, self._arrays[n].shape) for n, a in answers.items() if a is not None}
        if is_all_nan(given.values()):
            raise InputError(f"the reference of {self._entry} gives nothing but NaN")
        return dict.fromkeys(answers) | given


class SourceTunable(UserKernel):
    template: SourceKernel

    @cached_property
    def fingerprint(self) -> str:
        """Of neither the space nor the arrays' contents, so a run with other knob values or random data goes on."""
        kernel = self.template
        check = kernel._reference_text or sorted(kernel.default.items()), kernel.rtol, kernel.atol
        parts = kernel._source, kernel._entry, kernel._flags, kernel._args, kernel._buffers, kernel._values, check
        whole = digest_of((parts, kernel._geometry_text))
        if kernel._is_named:
            return whole
        return version(digest_of((kernel._file, kernel._entry)), digest_of(kernel._source), whole)

    @cached_property
    def has_reference(self) -> bool:
        return self.template._answers is not None

    def cases(self) -> list[Case]:
        kernel = self.template
        case = Case({name: as_buffer(array) for name, array in kernel._arrays.items()}, {})
        return [self.expecting(case, kernel._answers or {})]

    def _expected(self, buffer: Buffer, values: Any) -> Expected:
        array = self.template._arrays[buffer.name]
        if values.shape != array.shape:  # a struct's bytes, from a witness
            values = values.reshape(-1).view(array.dtype).reshape(array.shape)
        return Expected.of(values, array.dtype, (self.template.rtol, self.template.atol))


def _template_parameters(source: str) -> set[str]:
    lists = re.findall(r"\btemplate\s*<([^<>;{}]*)", only_code(source))
    return {name for each in lists for name in re.findall(r"(?:^|,)[\w\s:]*\w\s+(\w+)\s*(?=[,=]|$)", each)}


def _read(file: PathLike, include: Iterable[Path], caller: Path) -> tuple[Path, str]:
    """The file, and its text with its headers."""
    if isinstance(file, str) and "__global__" in file:
        raise InputError("SourceKernel takes the path of a CUDA file, not its text")
    path = _located(typed_path("the CUDA file", file), caller)
    folders = [_located(folder, caller) for folder in include]
    if absent := [folder for folder in folders if not folder.is_dir()]:
        raise InputError(f"the include folder {absent[0]} does not exist")
    own = [folder for folder in folders if not (folder / "cuda_runtime.h").exists()]  # NVRTC has a toolkit's headers
    return path, line_mark(1, path.name) + Inliner(own).text(read_source(path), path.name, path.parent)


def _place(path: Path) -> str:
    """A hash of its folder, which is the same in every checkout of a repository."""
    folder = path.absolute().parent.resolve()
    root = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), folder.anchor)
    return digest_of(str(folder.relative_to(root)))


def _located(path: Path, caller: Path) -> Path:
    """A relative path may also lie beside the Python file that names it."""
    found = {each.resolve(): each for each in (path, caller / path) if each.exists()}
    if len(found) > 1 and str(path) != ".":
        raise InputError(f"{path} could be {' or '.join(map(str, found))}; give its whole path")
    return next(iter(found.values()), path)


def _first_config(space: Space) -> Config:
    """Each knob's first value, if the constraints allow it."""
    first = {knob: values[0] for knob, values in space.knobs.items() if values}
    found = first if first in space else next(iter(space.configs() or ()), None) or space.sample(random.Random(0))
    if found is None:
        raise InputError("no config of the space passes its constraints")
    return found


def _split(arguments: Mapping[str, Any], constants: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, Any]]:
    """Copies of the arrays, and the scalars."""
    if not isinstance(arguments, Mapping) or not isinstance(constants, Mapping) or arguments.keys() & constants.keys():
        raise InputError(
            'arguments and constants must be dicts with distinct names, such as {"x": x, "n": np.int32(n)}'
        )
    arrays: dict[str, Array] = {}
    scalars: dict[str, Any] = {}
    for name, value in {**arguments, **constants}.items():
        if not isinstance(value, np.ndarray) and not (name in constants and isinstance(value, np.generic)):
            if name in constants:
                raise InputError(f"the constant {name} must be a NumPy array or scalar, not {shown(value)}")
            Scalar.of(name, scalars.setdefault(name, value))
        elif value.dtype.hasobject or not value.nbytes:
            raise InputError(f"argument {name} is empty, or holds Python objects")
        else:
            arrays[name] = np.array(value, value.dtype.newbyteorder("="), order="C")
    if not arrays.keys() - constants.keys():
        raise InputError("a kernel needs an array among its arguments, for its result")
    return arrays, scalars


def _require_apart(arrays: Mapping[str, Array], written: Collection[str]) -> None:
    """The check gives each array its own memory, so it could not show what a write to one does to another."""
    for first, second in itertools.combinations(arrays, 2):
        if (first in written or second in written) and np.shares_memory(arrays[first], arrays[second]):
            raise InputError(
                f"arguments {first} and {second} share memory, and the kernel may write one of them; "
                "pass a copy, or give the kernel a single parameter for both"
            )


def _whole(size: Any) -> Any:
    """np.ceil gives a float."""
    if isinstance(size, tuple | list):
        return tuple(map(_whole, size))
    return int(size) if isinstance(size, numbers.Real) and math.isfinite(size) and float(size).is_integer() else size  # type: ignore[call-overload]
