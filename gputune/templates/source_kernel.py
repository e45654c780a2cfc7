"""SourceKernel: a CUDA file as its author wrote it, with NumPy arguments."""

import functools
import math
import numbers
import random
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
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
from gputune.templates.arguments import Arguments, declaration, require_apart
from gputune.templates.expected import Expected, as_buffer, is_all_nan, widened
from gputune.templates.function_text import text_of, text_of_call
from gputune.templates.host_code import without_host_code
from gputune.templates.tunable import Case
from gputune.templates.user import Template, UserKernel
from gputune.templates.user_source import Inliner, folders_of, line_mark, only_code, read_source, split_flags
from gputune.templates.verify import run_verify, takes_config

# As nvcc compiles: as C++17, with denormals, and with the mathematics that it includes by itself.
FLAGS = ("--device-as-default-execution-space",)
# A file that was written for Kernel Tuner tests that name to leave its knobs undefined.
PREAMBLE = USERS_FILE + "#define kernel_tuner 1\n#include <math.h>\n"
LAUNCH_MACROS = tuple(f"{what}_size_{axis}" for what in ("grid", "block") for axis in "xyz")

Geometry = Callable[[Config], Any] | int | tuple[int, ...]


class SourceKernel(Template):
    """A kernel in a file, whose knobs are macros. docs/own-kernels.md describes the arguments.

    `arguments` has NumPy arrays and scalars by name, in the kernel's order, or functions of the config that give them.
    `reference` gets them, and gives the right value of each array that the kernel writes. `verify` gets those arrays
    and the arguments, and says whether they are right.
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
        verify: Callable[..., Any] | None = None,
        include: Iterable[PathLike] = (),
        constants: Mapping[str, Any] | None = None,
        shared_bytes: Callable[[Config], int] | int = 0,
        default: Config | None = None,
        flags: Iterable[str] | None = (),
        rtol: float | Mapping[str, float] | None = None,
        atol: float | Mapping[str, float] | None = None,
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
        self._launch_macros = _launch_macros(self._source, self.space.knobs, options)
        self.default = _first_config(self.space) if default is None else default
        self.rtol, self.atol, self.flops, self.bytes_moved = rtol, atol, flops, bytes_moved  # type: ignore[assignment]

        self.verify = verify
        if verify is not None:
            takes_config(verify)
        self._verify_text = verify and text_of_call(verify)
        self._reference_text = reference and text_of(reference)
        self._geometry_text = tuple(map(text_of, self._geometry))

        given = self._arguments = Arguments(arguments, constants or {})
        first = given.at(self.default)
        arrays = [name for name in given.passed if isinstance(first[name], np.ndarray)]
        self._answers = None if reference is None else self._answered(reference, first)
        self._reference = reference if given.functions else None  # else no worker needs it
        written = self._written(arrays)
        require_apart(
            {n: given.made(n, self.default) if n in given.functions else arguments[n] for n in arrays}, written
        )
        self._roles = dict.fromkeys(written, INOUT) | dict.fromkeys(given.constants, CONSTANT)
        self._fixed = {name: self._with_role(declaration(name, value)) for name, value in given.fixed.items()}
        self._buffers, self._values = _by_kind(self._fixed.values())

        # One file at two sizes is two workloads, whose records lie side by side.
        self._layer = name or re.sub(r"\W+", "_", entry).strip("_")[:150]
        sizes = [each for each in self._values if "int" in each.dtype]
        # A function counts by its text, as what it gives for the default would change with the space.
        functions = [(name, text_of_call(each, shapes=True)) for name, each in given.functions.items()]
        self._function_texts = functions
        digest = digest_of((self._file, entry, [(b.dtype, b.shape) for b in self._buffers], sizes, *functions), 10)
        self.name = identifier("a kernel's name", name or f"{self._layer}_{digest}")
        self._is_named = name is not None
        UserKernel.require_valid(self, "bytes_moved")

    def __repr__(self) -> str:
        return f"SourceKernel({self._file!r}, {self._entry!r})"

    def render(self, config: Config) -> Kernel:
        grid, block, shared_bytes = (_whole(each(dict(config)) if callable(each) else each) for each in self._geometry)
        # A knob that is a template's parameter is defined last, for the entry alone.
        early, late = ({k: v for k, v in config.items() if (k in self._parameters) == last} for last in (False, True))
        given = self._arguments
        buffers, values = _by_kind(
            self._fixed.get(name) or self._with_role(given.declared(name, config))
            for name in (*given.passed, *given.constants)
        )
        launch = Launch(self._entry, grid, block, given.passed, shared_bytes)
        sizes = dict(zip(LAUNCH_MACROS, (*launch.grid, *launch.block), strict=True))
        preamble = PREAMBLE + defines({name: sizes[name] for name in self._launch_macros})
        source = preamble + line_mark(1, KNOBS) + defines(early) + self._source + defines(late)
        return Kernel(source, buffers, (launch,), self._flags, values=values)

    def _written(self, arrays: list[str]) -> list[str]:
        """Configs cannot vote on an array that each has its own of, so there it is an input."""
        if not arrays:
            raise InputError("a kernel needs an array among its arguments, for its result")
        if self._answers is not None:
            return list(self._answers)
        if written := [name for name in arrays if self.verify or name in self._arguments.fixed]:
            return written
        raise InputError(f"every array of {self._entry} depends on the config, so it needs a reference or verify")

    def _with_role(self, each: Buffer | Scalar) -> Buffer | Scalar:
        return replace(each, role=self._roles.get(each.name, "input")) if isinstance(each, Buffer) else each

    def _answered(self, reference: Callable[[dict[str, Any]], Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """None stands for an array that is written, and that only `verify` checks, if anything."""
        if not callable(reference):
            raise InputError(f"reference must be a function of the arguments, not {shown(reference)}")
        try:
            answers = reference({name: widened(value) for name, value in given.items()})
        except Exception as error:
            raise InputError(f"the reference of {self._entry} raised {type(error).__name__}: {error}") from error
        arrays = [name for name in self._arguments.passed if isinstance(given[name], np.ndarray)]
        is_named = isinstance(answers, Mapping) and answers and not answers.keys() - arrays
        if not is_named or not (self.verify or any(each is not None for each in answers.values())):
            got = list(answers) if isinstance(answers, Mapping) else type(answers).__name__
            raise InputError(
                f"the reference of {self._entry} must give a dict with values for some of {arrays}, not {got}"
            )
        right = {n: UserKernel.shaped(n, a, given[n].shape) for n, a in answers.items() if a is not None}
        if right and is_all_nan(right.values()):
            raise InputError(f"the reference of {self._entry} gives nothing but NaN")
        return dict.fromkeys(answers) | right


class SourceTunable(UserKernel):
    template: SourceKernel
    unnamed_tolerance = None

    @cached_property
    def fingerprint(self) -> str:
        """Of neither the space nor the arrays' contents, so a run with other knob values or random data goes on."""
        kernel = self.template
        allowed = (sorted(each.items()) if isinstance(each, Mapping) else each for each in (kernel.rtol, kernel.atol))
        check = kernel._reference_text or kernel._verify_text or sorted(kernel.default.items()), *allowed
        passed = kernel._arguments.passed
        parts = kernel._source, kernel._entry, kernel._flags, passed, kernel._buffers, kernel._values, check
        whole = digest_of((parts, kernel._geometry_text, *filter(None, (kernel._verify_text, kernel._function_texts))))
        if kernel._is_named:
            return whole
        return version(digest_of((kernel._file, kernel._entry)), digest_of(kernel._source), whole)

    @property
    def _has_answers(self) -> bool:
        return self.template._answers is not None

    @property
    def _functions(self) -> list[Callable[..., Any]]:
        kernel = self.template
        return list(filter(callable, (kernel.verify, kernel._reference, *kernel._arguments.functions.values())))

    def cases(self) -> list[Case]:
        """What all configs share."""
        kernel = self.template
        inputs = {each.name: as_buffer(kernel._arguments.fixed[each.name]) for each in kernel._buffers}
        case = Case(inputs, {}, remake=self._completed)
        return [case if kernel._reference else self.expecting(case, kernel._answers or {})]

    def _completed(self, case: Case, config: Config) -> Case:
        kernel, given = self.template, self.template._arguments.at(config)
        own = {n: as_buffer(given[n]) for n in kernel._arguments.functions if isinstance(given[n], np.ndarray)}
        case = replace(case, inputs={**case.inputs, **own})
        if kernel._reference:
            answers = kernel._answered(kernel._reference, given)
            if answers.keys() != (kernel._answers or {}).keys():
                raise InputError(
                    f"the reference of {kernel._entry} names other arrays for {config} than for the default"
                )
            right = {n: Expected.of(a, given[n].dtype, self._allowed(n)) for n, a in answers.items() if a is not None}
            case = replace(case, expected=right)
        return replace(case, verify=kernel.verify and functools.partial(run_verify, kernel.verify, given, config))

    def _expected(self, buffer: Buffer, values: Any) -> Expected:
        array = self.template._arguments.fixed[buffer.name]
        if values.shape != array.shape:  # a struct's bytes, from a witness
            values = values.reshape(-1).view(array.dtype).reshape(array.shape)
        return Expected.of(values, array.dtype, self._allowed(buffer.name))


def _template_parameters(source: str) -> set[str]:
    lists = re.findall(r"\btemplate\s*<([^<>;{}]*)", only_code(source))
    return {name for each in lists for name in re.findall(r"(?:^|,)[\w\s:]*\w\s+(\w+)\s*(?=[,=]|$)", each)}


def _launch_macros(source: str, knobs: Collection[str], options: Iterable[str]) -> list[str]:
    """Kernel Tuner defines each size of the launch. Its files are known by their knob `block_size_x`."""
    if "block_size_x" not in knobs:
        return []
    code = only_code(source)
    variables = re.findall(r"\b(?:int|unsigned|long|short|auto|\w+_t|const)[ \t]+(?=(\w+))", code)
    wanted = set(re.findall(r"\w+", code)) - {*knobs, *variables, *re.findall(r"-D(\w+)", " ".join(options))}
    return [name for name in LAUNCH_MACROS if name in wanted]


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


def _by_kind(declared: Iterable[Buffer | Scalar]) -> tuple[tuple[Buffer, ...], tuple[Scalar, ...]]:
    every = list(declared)
    return tuple(b for b in every if isinstance(b, Buffer)), tuple(s for s in every if isinstance(s, Scalar))


def _whole(size: Any) -> Any:
    """np.ceil gives a float."""
    if isinstance(size, tuple | list):
        return tuple(map(_whole, size))
    return int(size) if isinstance(size, numbers.Real) and math.isfinite(size) and float(size).is_integer() else size  # type: ignore[call-overload]
