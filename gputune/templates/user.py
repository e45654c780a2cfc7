"""Users' own kernels: the public Template class, and its adapter to the runners."""

import contextlib
import functools
import inspect
import math
import numbers
import os
import pickle
import secrets
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from gputune.core import analytic
from gputune.core.analytic import Work
from gputune.core.digest import digest_of
from gputune.core.dtype import DTYPES, FLOAT32
from gputune.core.errors import InputError, one_of
from gputune.core.files import PathLike
from gputune.core.kernel import GIVEN, WRITTEN, Buffer, Kernel, identifier
from gputune.core.space import Config, Space
from gputune.core.target import Target
from gputune.core.trial import CUSTOM
from gputune.core.versions import hashed_part
from gputune.core.workload import Array, Tolerance
from gputune.templates.expected import Allowed, Expected, widened
from gputune.templates.function_text import INSTALLED, text_of_call
from gputune.templates.tunable import Case, DataNeeded, Tunable
from gputune.templates.user_source import Inliner, folders_of
from gputune.templates.verify import run_verify, takes_config

LIGHT_BYTES = 2**20

_pickling = threading.Lock()  # cloudpickle's registry is global


class Template(ABC):
    """Subclass this to tune a kernel of your own, and pass an instance to `Task`."""

    name: str  # a C identifier that stands for the computation and its shapes
    space: Space
    default: Config
    flops: float = 0  # for estimates, the scheduler and GFLOP/s; optional
    bytes_moved: float = 0  # for GB/s; by default, each array once
    include: Iterable[PathLike] = ()  # the folders of the headers that its source includes
    rtol: float | Mapping[str, float] = 1e-4  # for all outputs, or by their names
    atol: float | Mapping[str, float] = 1e-4
    verify: Any = None  # a method of (outputs, arguments), and maybe the config, that says whether they are right

    @abstractmethod
    def render(self, config: Config) -> Kernel:
        """The source, buffers and launches for one config. Inputs and outputs must be the same for all."""

    def reference(self, inputs: Mapping[str, Array]) -> Array | Mapping[str, Array]:
        """The right output, or a dict of several, for inputs and values by name. Floats arrive as float64.

        With neither this nor `verify`, the outputs that most configs give are taken as right.
        """
        raise NotImplementedError

    def inputs(self, rng: np.random.Generator) -> Mapping[str, Array]:
        """The inputs to check with; unless overridden, standard normal, or small where they have no sign."""

        def drawn(buffer: Buffer) -> Array:
            if np.dtype(buffer.dtype).kind in "ub":
                return rng.integers(2 if buffer.dtype == "bool" else 128, size=buffer.shape)
            real = rng.standard_normal(buffer.shape)
            return real + 1j * rng.standard_normal(buffer.shape) if "complex" in buffer.dtype else real

        return {buffer.name: drawn(buffer) for buffer in self.render(dict(self.default)).with_role(*GIVEN)}


class UserKernel(Tunable):
    unnamed_tolerance: float | None = 1e-4  # for an output that a dict of tolerances leaves out

    def __init__(self, template: Template, target: Target) -> None:
        self.require_valid(template)
        self.template = template
        self.target = target
        self.name = template.name
        self.identity = {"op": CUSTOM, "name": self.name}
        self.flops = template.flops
        self.has_verify = callable(template.verify)
        self.witnesses: list[Config] = []  # with no reference, the configs that gave the majority's output
        self._token = secrets.token_hex(8)

    @staticmethod
    def require_valid(template: Template, *more: str) -> None:
        name = identifier("a template's name", getattr(template, "name", None))
        for member in ("flops", "rtol", "atol", *more):
            if (value := getattr(template, member)) is None and member.endswith("tol"):
                continue
            for each in value.values() if isinstance(value, Mapping) and member.endswith("tol") else [value]:
                if not isinstance(each, numbers.Real) or not 0 <= float(each) < np.inf:
                    raise InputError(f"template {name}: {member} must be a finite number of at least 0, not {each!r}")
        space, default = getattr(template, "space", None), getattr(template, "default", None)
        if not isinstance(space, Space) or not isinstance(default, Mapping) or default not in space:
            raise InputError(f"template {name} needs a `space`, and a `default` config that lies in it")
        for member in ("rtol", "atol"):
            allowed = getattr(template, member)
            for output in allowed if isinstance(allowed, Mapping) else ():
                written = [buffer.name for buffer in template.render(dict(default)).with_role(*WRITTEN)]
                one_of(f"template {name}: a key of {member}", output, written)
        if callable(template.verify):
            takes_config(template.verify)

    @staticmethod
    def shaped(name: str, values: Any, shape: tuple[int, ...]) -> Array:
        """What a reference gave for an array."""
        try:
            array = np.asarray(values)
        except (ValueError, TypeError) as error:
            raise InputError(f"the reference gives no array for {name}: {error}") from error
        if array.size != math.prod(shape) or array.dtype.hasobject:
            given = f"{array.dtype} of shape {list(array.shape)}"
            raise InputError(f"the reference gives {given} for {name}, whose shape is {list(shape)}")
        return array.reshape(shape)

    @property
    def witness(self) -> Config:
        """The config whose output stands in for a reference."""
        return self.witnesses[0] if self.witnesses else self.default()

    @property
    def cases_key(self) -> tuple[str, str]:
        """A cluster's workers outlive a run, and the next may have other arrays or witnesses."""
        return self.name, self._token

    @property
    def _settled(self) -> dict[str, Any]:
        """What a worker cannot work out for itself. It may lack the source file."""
        return {name: getattr(self, name) for name in ("fingerprint", "witnesses", "_token")}

    def without_data(self) -> Tunable:
        return _Withheld(self) if len(self._pickled) > LIGHT_BYTES else self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (type(self), self._pickled, self.target), self._settled

    @cached_property
    def _pickled(self) -> bytes:
        """With the code of the user's own modules, which a worker may be unable to import."""
        homes = (inspect.getmodule(getattr(function, "func", function)) for function in self._functions)
        modules = [each for each in homes if not str(getattr(each, "__file__", "")).startswith(INSTALLED)]
        with _pickling, contextlib.ExitStack() as cleanup:
            for module in (sys.modules.get(type(self.template).__module__), *modules):
                is_users = module and module.__name__.partition(".")[0] != "gputune"
                if module and is_users and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                    cloudpickle.register_pickle_by_value(module)
                    cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
            try:
                return bytes(cloudpickle.dumps(self.template))
            except (TypeError, pickle.PicklingError) as error:
                raise InputError(f"{self.name} has to be sent to a worker, and cannot be pickled: {error}") from error

    @property
    def _functions(self) -> list[Callable[..., Any]]:
        """The user's, which workers call."""
        return [self.template.verify] * self.has_verify

    @cached_property
    def fingerprint(self) -> str:
        """It covers the check too: a corrected reference overturns what the records say of each config."""
        template = self.template
        kernel, allowed = self.render(self.default()), (template.rtol, template.atol)
        parts: list[object] = [kernel, *map(_spelt, allowed), *kernel.values]
        for name in ("reference", "inputs"):
            if getattr(type(template), name) is not getattr(Template, name):
                with contextlib.suppress(OSError, TypeError):  # typed at a prompt, it has no source
                    parts.append(inspect.getsource(getattr(template, name)))
        return digest_of([*parts, text_of_call(template.verify)] if self.has_verify else parts, 16)

    def is_unchanged(self, template: str, config: Config) -> bool:
        return hashed_part(template) == hashed_part(self.fingerprint)

    def renders(self, config: Config, kernel: Kernel) -> bool:
        """Whether a stored kernel is still what the template has for that config."""
        with contextlib.suppress(InputError):
            return config in self.space() and self.render(config) == kernel
        return False

    @cached_property
    def has_reference(self) -> bool:
        """Or a `verify` in its place. With neither, the configs vote."""
        return self.has_verify or self._has_answers

    @property
    def _has_answers(self) -> bool:
        return getattr(self.template.reference, "__func__", None) is not Template.reference

    @property
    def work_done(self) -> tuple[float, float]:
        buffers = self.render(self.default()).with_role(*GIVEN, "output")
        # Here and for `include`: a subclass may use the name for something else.
        moved = self.template.bytes_moved if isinstance(self.template.bytes_moved, numbers.Real) else 0
        return float(self.flops), float(moved or sum(buffer.nbytes for buffer in buffers))

    def space(self) -> Space:
        return self.template.space

    def default(self) -> Config:
        return dict(self.template.default)

    def render(self, config: Config) -> Kernel:
        try:
            # In the space's order, so that a config from the records renders as it did in its trial.
            kernel = self.template.render({knob: config[knob] for knob in self.template.space.knobs if knob in config})
        except Exception as error:
            raise InputError(f"template {self.name} raised {type(error).__name__}: {error} for {config}") from error
        if not isinstance(kernel, Kernel):
            raise InputError(f"template {self.name}: render must return a Kernel, not {type(kernel).__name__}")
        if self._folders:
            return replace(kernel, source=Inliner(self._folders).text(kernel.source, "kernel.cu", None))
        return kernel

    @cached_property
    def _folders(self) -> list[Path]:
        with contextlib.suppress(InputError):
            return list(filter(os.path.isdir, folders_of(self.template.include)))
        return []

    def cases(self) -> list[Case]:
        kernel = self.render(self.default())
        cases = []
        for seed in (0, 1):
            given = self.template.inputs(np.random.default_rng(seed))
            inputs = {
                buffer.name: np.asarray(given[buffer.name], buffer.dtype, order="C").reshape(buffer.shape)
                for buffer in kernel.with_role(*GIVEN)
            }
            case = Case(inputs, {}, remake=functools.partial(self._remade, inputs))
            if self._has_answers:
                given = inputs | {each.name: each.value for each in kernel.values}
                answers = self.template.reference({name: widened(value) for name, value in given.items()})
                case = self.expecting(case, self._by_buffer(answers, kernel))
            cases.append(case)
        return cases

    def _remade(self, inputs: Mapping[str, Array], case: Case, config: Config) -> Case:
        """The case's own inputs may lie on a GPU by now."""
        if not self.has_verify:
            return case
        arguments = {**inputs, **{each.name: each.value for each in self.render(config).values}}
        return replace(case, verify=functools.partial(run_verify, self.template.verify, arguments, config))

    def _by_buffer(self, answers: Any, kernel: Kernel) -> dict[str, Any]:
        shapes = {buffer.name: buffer.shape for buffer in kernel.with_role(*WRITTEN)}
        answers = answers if isinstance(answers, Mapping) else {kernel.output.name: answers}
        if answers.keys() != shapes.keys() or not (self.has_verify or any(a is not None for a in answers.values())):
            raise InputError(f"template {self.name}: its reference must give a dict of {', '.join(shapes)}")
        return {name: None if each is None else self.shaped(name, each, shapes[name]) for name, each in answers.items()}

    def expecting(self, case: Case, answers: Mapping[str, Any]) -> Case:
        """A buffer with no answer is not checked."""
        written = [b for b in self.render(self.default()).with_role(*WRITTEN) if answers.get(b.name) is not None]
        return replace(case, expected={b.name: self._expected(b, answers[b.name]) for b in written})

    def _expected(self, buffer: Buffer, values: Any) -> Expected:
        allowed = self._allowed(buffer.name)
        if buffer.dtype == "int32" and None not in allowed:  # the one integer type that has always had both tolerances
            return Expected(np.asarray(values, np.float64, order="C"), allowed)
        return Expected.of(values, np.dtype(buffer.dtype), allowed)

    def _allowed(self, output: str) -> Allowed:
        relative, absolute = (
            each.get(output, self.unnamed_tolerance) if isinstance(each, Mapping) else each
            for each in (self.template.rtol, self.template.atol)
        )
        return relative, absolute

    def tolerance(self, config: Config, case: Case) -> Tolerance:
        return 0, 0  # each of its outputs has its own

    def work(self, config: Config) -> list[Work]:
        """All that the launches reveal: each moves its buffers once, spread evenly over its threads."""
        try:
            kernel = self.render(config)
        except InputError:
            kernel = self.render(self.default())  # the search may rank it; its trial will fail with the cause
        launches = kernel.computing
        described = []
        for launch in launches:
            moved = sum(buffer.nbytes for buffer in kernel.buffers if buffer.name in launch.args)
            blocks, threads = max(1, int(np.prod(launch.grid))), max(1, launch.threads)
            words = moved / 4 / (blocks * threads)
            work = Work(
                blocks,
                threads,
                registers=32,
                memory_bytes=moved,
                cache_bytes=moved / blocks,
                shared_bytes=launch.shared_bytes,
                fmas=self.flops / 2 / len(launches) / (blocks * threads),
                instructions=20 + 2 * words,
                load_store_cycles=words,
                trips=1 + words / 16,
            )
            described.append(work)
        return described

    def roofline(self) -> float:
        return analytic.roofline(self.flops, self._output.nbytes, DTYPES.get(self._output.dtype, FLOAT32), self.target)

    @cached_property
    def _output(self) -> Buffer:
        return self.render(self.default()).output


class _Withheld(UserKernel):
    """All that a GPU worker needs once it has the cases. Arrays would take longer to send than a trial to run."""

    def __init__(self, whole: UserKernel) -> None:
        self.name, self.flops, self.has_reference = whole.name, whole.flops, whole.has_reference
        vars(self).update(whole._settled, has_verify=whole.has_verify)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (_Withheld,), vars(self)

    def cases(self) -> list[Case]:
        raise DataNeeded(self.name)


def _spelt(allowed: float | Mapping[str, float] | None) -> object:
    if isinstance(allowed, Mapping):
        return sorted((name, float(each)) for name, each in allowed.items())
    return None if allowed is None else float(allowed)


def _unpickled(kind: type[UserKernel], data: bytes, target: Target) -> UserKernel:
    return kind(cloudpickle.loads(data), target)
