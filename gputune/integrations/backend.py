"""The torch.compile back end."""

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gputune.core.errors import InputError, one_of
from gputune.frontend.torch.calls import note_use, visit
from gputune.frontend.torch.capture import Captured, capture, needs_gradients
from gputune.frontend.torch.sizes import Sizes
from gputune.graph.ir import WeightFormat
from gputune.integrations.comparison import Duels, Referee
from gputune.integrations.torch_choice import Chooser
from gputune.integrations.torch_rewrite import Rewritten
from gputune.integrations.weight_watch import Watch, stamp
from gputune.library.loader import KernelLoader
from gputune.runner.torch_cuda import Precision

OPTIONS = ("compare", "weight_bits", "group")
RESTLESS = 2  # changes of a buffer, after which it is passed on every call like any input


class Backend:
    def __init__(self, loader: KernelLoader, duels: Duels) -> None:
        self.__name__ = "gputune"
        self.loader = loader
        self.building = threading.RLock()
        self.graphs: weakref.WeakSet[CompiledGraph] = weakref.WeakSet()
        self._duels = duels
        self._with_options: dict[Any, Callable[..., Any]] = {}
        self._said: set[str] = set()

    def __call__(
        self, module: Any, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
    ) -> Any:
        if mode:
            raise InputError(f"the gputune back end has no mode {mode!r}; capture its calls with torch.cuda.graph")
        chooser = self.chooser(**{one_of("an option", name, OPTIONS): value for name, value in (options or {}).items()})
        if needs_gradients(module, inputs):
            self.warn(["a call that needs gradients; use torch.no_grad() for inference"])
            return module.forward
        return capture(module, inputs, lambda captured: CompiledGraph(self, chooser, captured))

    def chooser(self, compare: bool = True, weight_bits: int | None = None, group: int | None = None) -> Chooser:
        referee = Referee(self.loader, self._duels if one_of("compare", compare, (True, False)) else None)
        return Chooser(self.loader, referee, WeightFormat.checked(weight_bits, group))

    def with_options(self, options: Mapping[str, Any]) -> Callable[..., Any]:
        """One for equal options: Dynamo keeps graphs for each back end, and only so many for a function."""
        self.chooser(**options)  # which checks them
        return self._with_options.setdefault(tuple(options.items()), lambda graph, inputs: self(graph, inputs, options))

    def forget_stale(self) -> None:
        for graph in list(self.graphs):
            graph.forget_stale()

    def warn(self, left: Sequence[str]) -> None:
        """Of each thing once."""
        if new := [text for text in left if text not in self._said]:
            self._said.update(new)
            warnings.warn(f"gputune leaves to PyTorch: {'; '.join(new)}", stacklevel=2)


class _Built(NamedTuple):
    rewritten: Rewritten
    watch: Watch


class CompiledGraph:
    """Dynamo passes the weights as arguments. The graph is rewritten for each set of them, and when one changes."""

    def __init__(self, backend: Backend, chooser: Chooser, captured: Captured) -> None:
        self._backend = backend
        self._chooser = chooser
        self._captured = captured
        self._built: dict[tuple[Any, ...], _Built] = {}
        self._changes = Counter[int]()
        self._watched = list(captured.weights)
        backend.graphs.add(self)

    def __call__(self, *args: Any) -> Any:
        captured, current = self._captured, visit.get()
        sizes = captured.symbols.read(args)
        lengths = captured.symbols.measure(sizes)
        if 0 in lengths:
            return captured.module(*args)
        rewritten = self._rewritten(args, sizes)
        note_use(captured, args, sizes)
        if current:
            current.graphs.append((rewritten.verdicts, lengths))
        if current and current.is_rehearsal:
            rewritten.prepare(lengths)
            return captured.module(*args)
        return rewritten.module.forward(lengths, *args)

    def forget_stale(self) -> None:
        for key, built in list(self._built.items()):
            if built.watch.has_lost_its_tensors():
                self._built.pop(key, None)

    def _rewritten(self, args: Sequence[Any], sizes: Sizes) -> Rewritten:
        settings = self._backend.loader.gpu and (Precision.current(torch), torch.backends.cudnn.enabled)
        weights = [args[index] for index in self._watched]
        key, stamps = (settings, *map(id, weights)), list(map(stamp, weights))
        if (built := self._built.get(key)) and built.watch.holds(stamps):
            return built.rewritten
        with self._backend.building:
            if (built := self._built.get(key)) and built.watch.holds(stamps):
                return built.rewritten
            if built:
                changed = zip(self._watched, built.watch.stamps, stamps, strict=False)
                self._changes.update(at for at, old, new in changed if old != new and not _is_parameter(args[at]))
            self._watched = [at for at in self._watched if self._changes[at] < RESTLESS and stamp(args[at])]
            self._backend.forget_stale()
            return self._build(settings, {index: args[index] for index in self._watched}, sizes)

    def _build(self, settings: Any, weights: Mapping[int, Any], sizes: Sizes) -> Rewritten:
        with torch.inference_mode(False), torch.no_grad():
            rewritten = Rewritten(self._captured, self._chooser.choose(self._captured, sizes, weights))
        reasons: dict[str | None, list[str]] = {}
        for verdict in (verdict for verdict in rewritten.verdicts if verdict.is_lacking):
            reasons.setdefault(verdict.objection, []).append(verdict.name)
        self._backend.warn([f"{_listed(names)} ({reason})" for reason, names in reasons.items()])

        key, all_built = (settings, *map(id, weights.values())), self._built
        all_built[key] = _Built(rewritten, Watch(list(weights.values()), lambda _: all_built.pop(key, None)))
        return rewritten


def _is_parameter(tensor: Any) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
