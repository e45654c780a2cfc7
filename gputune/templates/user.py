"""Users' own kernels: the public Template class, and its adapter to the runners."""

import contextlib
import hashlib
import inspect
import numbers
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np

from gputune.core import analytic
from gputune.core.analytic import Work
from gputune.core.dtype import DTYPES, FLOAT32
from gputune.core.errors import InputError
from gputune.core.kernel import Buffer, Kernel, identifier
from gputune.core.space import Config, Space
from gputune.core.target import Target
from gputune.core.workload import Array, Tolerance
from gputune.templates.tunable import Case, Tunable

_pickling = threading.Lock()  # cloudpickle's registry is global


class Template(ABC):
    """Subclass this to tune a kernel of your own, and pass an instance to `Task`."""

    name: str  # a C identifier that stands for the computation and its shapes
    space: Space
    default: Config
    flops: float = 0  # for estimates and the scheduler; optional
    rtol: float = 1e-4
    atol: float = 1e-4

    @abstractmethod
    def render(self, config: Config) -> Kernel:
        """The source, buffers and launches for one config. Inputs and output must be the same for all."""

    @abstractmethod
    def reference(self, inputs: Mapping[str, Array]) -> Array:
        """The right output, for inputs by buffer name. Floating-point ones arrive as float64."""

    def inputs(self, rng: np.random.Generator) -> Mapping[str, Array]:
        """The inputs to check with; standard normal unless overridden."""
        buffers = self.render(dict(self.default)).buffers
        return {buffer.name: rng.standard_normal(buffer.shape) for buffer in buffers if buffer.role == "input"}


class UserKernel(Tunable):
    def __init__(self, template: Template, target: Target) -> None:
        self.template = template
        self.target = target
        self.name = identifier("a template's name", getattr(template, "name", None))
        self.identity = {"op": "custom", "name": self.name}
        for member in ("flops", "rtol", "atol"):
            if not isinstance(value := getattr(template, member), numbers.Real) or not 0 <= float(value) < np.inf:
                raise InputError(f"template {self.name}: {member} must be a finite number of at least 0, not {value!r}")
        self.flops = template.flops
        space, default = getattr(template, "space", None), getattr(template, "default", None)
        if not isinstance(space, Space) or not isinstance(default, Mapping) or default not in space:
            raise InputError(f"template {self.name} needs a `space`, and a `default` config that lies in it")

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._pickled, self.target, self.fingerprint)

    @cached_property
    def _pickled(self) -> bytes:
        """With the code of the template's own module, which a worker may be unable to import."""
        module = sys.modules.get(type(self.template).__module__)
        with _pickling, contextlib.ExitStack() as cleanup:
            if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
            return bytes(cloudpickle.dumps(self.template))

    @cached_property
    def fingerprint(self) -> str:
        """It covers the check too: a corrected reference overturns what the records say of each config."""
        template = self.template
        parts: list[object] = [self.render(self.default()), float(template.rtol), float(template.atol)]
        for name in ("reference", "inputs"):
            if getattr(type(template), name) is not getattr(Template, name):
                with contextlib.suppress(OSError, TypeError):  # typed at a prompt, it has no source
                    parts.append(inspect.getsource(getattr(template, name)))
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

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
        return kernel

    def cases(self) -> list[Case]:
        kernel = self.render(self.default())
        cases = []
        for seed in (0, 1):
            given = self.template.inputs(np.random.default_rng(seed))
            inputs = {
                buffer.name: np.asarray(given[buffer.name], buffer.dtype, order="C").reshape(buffer.shape)
                for buffer in kernel.buffers
                if buffer.role == "input"
            }
            widened = {name: a.astype(np.float64 if a.dtype.kind != "i" else a.dtype) for name, a in inputs.items()}
            cases.append(
                Case(inputs, np.asarray(self.template.reference(widened), np.float64).reshape(kernel.output.shape))
            )
        return cases

    def tolerance(self, config: Config, case: Case) -> Tolerance:
        return self.template.rtol, self.template.atol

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


def _unpickled(data: bytes, target: Target, fingerprint: str) -> UserKernel:
    kernel = UserKernel(cloudpickle.loads(data), target)
    kernel.fingerprint = fingerprint  # a worker may lack the source file
    return kernel
