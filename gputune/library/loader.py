"""Finds and loads each workload's kernel once, for plain calls, patched modules and whole models alike."""

import functools
import threading
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from gputune.backend.gpu import Gpu
from gputune.core.errors import Error
from gputune.core.kernel import Kernel, Launcher
from gputune.core.space import Config, config_key
from gputune.core.workload import Workload
from gputune.library.arrays import ArrayLibraries
from gputune.library.call import BoundKernel, Program
from gputune.library.first_use import Gate
from gputune.library.lookup import Catalog, Match
from gputune.plan.plan import Signature
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.ops import OPERATORS, workload_from_dict
from gputune.templates.tunable import Tunable
from gputune.templates.user import Template
from gputune.tuner.task import at_precision, tunable_of

W = TypeVar("W", bound=Workload | Template)

KEPT_SIZES = 1024


class UntunedWarning(UserWarning):
    """A layer runs on a config that was not tuned for it on this device."""


class KernelLoader:
    """`gpu` is None offline. Safe to call from several threads."""

    def __init__(self, catalog: Catalog, gpu: Gpu | None, strict: bool, may_compile: bool) -> None:
        self.catalog = catalog
        self.gpu = gpu
        self.may_compile = may_compile
        self.arrays = ArrayLibraries(gpu, may_compile)
        self.strict = strict
        self._gate = Gate(catalog, gpu, may_compile)
        self._kernels: dict[Workload | Template, BoundKernel] = {}
        self._recent = functools.lru_cache(KEPT_SIZES)(self._find_kernel)  # sizes within a range are kept only here
        self._configured: dict[tuple[Workload, str], Program] = {}
        self._given: dict[tuple[str, Kernel], tuple[Kernel, Launcher]] = {}
        self._warned: set[Workload | Template] = set()
        self._loading: dict[Workload | Template, threading.Lock] = {}

    def lookup(self, workload: Workload | Template) -> Match:
        """The first kernel that is not known to be wrong here."""
        match = self._lookup(workload, self.strict)
        if not (self.gpu or self.catalog.wrong):
            return match
        tunable, matches = self._in_turn(self.resolved(workload), match, self.strict)
        return next((each for each in matches if not self._gate.known_fault(tunable, each)), match)

    def resolved(self, workload: W) -> W:
        """A precision is a permission: the layer runs at full precision where the loaded files have more for that."""

        def merit(candidate: W) -> tuple[bool, ...]:
            match = self._find(candidate, self.strict)
            return (match._is_tuned, match.found != "default", match._cubin is not None) if match else ()

        full = at_precision(workload, None)
        return workload if full is workload else max(workload, full, key=merit)

    def _find(self, workload: Workload | Template, strict: bool) -> Match | None:
        tunable = tunable_of(workload, self.catalog.target)
        return self.catalog.find(tunable, exact_first=strict, built_only=not self.may_compile)

    def _lookup(self, workload: Workload | Template, strict: bool) -> Match:
        match = self._find(self.resolved(workload), strict)
        here = self.catalog.device or self.catalog.target.name
        if match is None:
            raise Error(f"compile=False, and no loaded export has a kernel that runs on {here} for {workload}")
        if strict and not match._is_tuned:
            raise Error(
                f"strict=True, and there is no record on {here} for {workload}; the lookup found: {match.found}"
            )
        return match

    def kernel(self, workload: Workload | Template, quiet: bool = False) -> BoundKernel:
        """With nothing bound. `quiet` is for work that is never a task, and so has no record to miss."""
        return self._kernels.get(workload) or self._recent(workload, quiet)

    def is_tuned(self, workload: Workload) -> bool:
        match = self._find(self.resolved(workload), self.strict)
        return bool(match and match._is_tuned)

    def warn_if_untuned(self, workload: Workload | Template, match: Match) -> None:
        if not match._is_tuned and workload not in self._warned:
            self._warned.add(workload)
            used = "the default config" if match.found == "default" else f"the config of {match.origin}"
            warnings.warn(f"no record on this device for {workload}; using {used}", UntunedWarning, stacklevel=5)

    def configured(self, workload: Workload, config: Config) -> Program:
        """With a config that was tuned for another workload."""
        if (key := (workload, config_key(config))) not in self._configured:
            operator = BuiltInKernel(workload, self.catalog.target)
            match = Match(found="nearest", config=config, _kernel=operator.render(config))
            served, launcher = self._gate.first_sound(operator.name, operator, self.catalog.successors(operator, match))
            self._configured[key] = Program(served._kernel, launcher, self.arrays)
        return self._configured[key]

    def given(self, name: str, kernel: Kernel, signature: Signature | None) -> tuple[Kernel, Launcher]:
        """For a kernel of a Plan. What takes its place, if it fails, has no buffers of its own."""
        if known := self._given.get((name, kernel)):
            return known
        match = self.catalog.given(name, kernel)
        if not (self.may_compile or match._cubin):
            here = self.catalog.device or self.catalog.target.name
            raise Error(
                f"compile=False, and no loaded export has the model's kernel {name} for {here}; "
                "export the model for this GPU and these shapes"
            )
        tunable, matches = None, iter([match])
        if match._entry and match._entry.workload["op"] in OPERATORS:
            tunable, matches = self._in_turn(workload_from_dict(match._entry.workload), match, self.strict)
        fitting = (
            each
            for each in matches
            if each._kernel.buffers == kernel.buffers or not each._kernel.with_role("scratch", "packed")
        )
        served, launcher = self._gate.first_sound(name, tunable, fitting, signature)
        return self._given.setdefault((name, kernel), (served._kernel, launcher))

    def _in_turn(self, workload: Workload | Template, match: Match, strict: bool) -> tuple[Tunable, Iterator[Match]]:
        """What the match was made for; and it, with those that may take its place.

        On the CPU a kernel is a program with the user's rights, so there a file gives only its config.
        """
        tunable = tunable_of(match.serves or workload, self.catalog.target)
        matches = self.catalog.successors(tunable, match, built_only=not self.may_compile)
        if self.gpu is None and isinstance(tunable, BuiltInKernel):
            matches = (replace(each, _kernel=_from_templates(tunable, each.config)) for each in matches)
        return tunable, (each for each in matches if each._is_tuned or not (strict and match._is_tuned))

    def _find_kernel(self, workload: Workload | Template, quiet: bool) -> BoundKernel:
        match = self._lookup(workload, self.strict and not quiet)
        if isinstance(workload, Workload) and match.serves and match.serves != workload:
            shared = self.kernel(match.serves, quiet)
            return shared.on(shared.program.at(workload.free_sizes(), workload.shapes))
        with self._loading.setdefault(workload, threading.Lock()):
            if workload not in self._kernels:
                tunable, matches = self._in_turn(self.resolved(workload), match, self.strict and not quiet)
                served, launcher = self._gate.first_sound(tunable.name, tunable, matches)
                if served.config == match.config and not quiet:
                    self.warn_if_untuned(workload, match)
                self._kernels[workload] = BoundKernel(Program(served._kernel, launcher, self.arrays), {})
        return self._kernels[workload]


def _from_templates(operator: BuiltInKernel, config: Config) -> Kernel:
    return operator.render(operator.plainest() if operator.problem(config) else config)
