"""Calling a module under torch.compile, and keeping track of which graphs it ran, at which sizes."""

import copy
import itertools
import sys
import threading
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gputune.core.errors import InputError
from gputune.frontend.torch.capture import Captured
from gputune.frontend.torch.sizes import Sizes

MOST_SIZES = 32  # that are kept for a graph, beside each symbol's extremes
SETTINGS = {
    "cache_size_limit": 64,  # graphs for one function, after which it runs in PyTorch
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would never be called
    "allow_rnn": True,  # or the layers around one are lost with it
}
UNLIMITED = dict.fromkeys(("cache_size_limit", "accumulated_cache_size_limit"), sys.maxsize)
LEAVES = (torch.nn.Linear, torch.nn.Conv2d)


@dataclass
class Visit:
    """One call of a module that gputune compiled itself."""

    owner: Any
    store: Any = None  # for what is derived from frozen weights
    is_rehearsal: bool = False  # then PyTorch's own operators compute
    graphs: list[Any] = field(default_factory=list)  # what each of them had to say
    calls: list[Any] | None = None  # where they are wanted: each graph's function, arguments and results


visit: ContextVar[Visit | None] = ContextVar("visit", default=None)


class Use:
    """A graph with one module's weights, which it does not keep alive."""

    def __init__(self, captured: Captured, weights: Mapping[int, Any]) -> None:
        self.captured = captured
        self.sizes: dict[Sizes, None] = {}
        self._weights = {index: weakref.ref(tensor) for index, tensor in weights.items()}

    @property
    def weights(self) -> dict[int, Any] | None:
        """None once one is gone, or has another type."""
        found = {index: reference() for index, reference in self._weights.items()}
        traced = ((tensor, self.captured.inputs[index].meta["val"]) for index, tensor in found.items())
        same = all(a is not None and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) for a, b in traced)
        return found if same else None

    def add(self, sizes: Sizes) -> None:
        if sizes in self.sizes:
            return
        met = [*self.sizes, sizes]
        if len(met) > 2 * (MOST_SIZES + len(sizes)):
            ends = (end(met, key=lambda each: each[at]) for at in range(len(sizes)) for end in (min, max))
            met = [*met[:MOST_SIZES], *ends]
        self.sizes = dict.fromkeys(met)


# By the module that was visited; or else by the graph's first weight, as a back end is not told of modules.
_uses: Any = WeakIdKeyDictionary()
_entries = itertools.count()
_changing = threading.Lock()
_calls = Counter[tuple[int, str]]()  # that are under way, for each attribute that they have changed


def note_use(captured: Captured, args: Sequence[Any], sizes: Sizes) -> None:
    weights, current = [args[index] for index in captured.weights], visit.get()
    if current or weights:
        uses, key = _uses.setdefault(current.owner if current else weights[0], {}), (captured, *map(id, weights))
        if key not in uses:
            for gone in [other for other, use in list(uses.items()) if use.weights is None]:
                uses.pop(gone, None)
            uses[key] = Use(captured, dict(zip(captured.weights, weights, strict=True)))
        uses[key].add(sizes)


def uses_of(module: Any) -> list[Use]:
    module = plain_module(module)
    owners = (*module.modules(), *module.parameters(), *module.buffers())
    return [use for owner in owners for use in list(_uses.get(owner, {}).values()) if use.weights is not None]


class NotOneGraph(Exception):
    pass


class Caller:
    """Calls a function of one module under torch.compile, in evaluation mode and with no gradients."""

    def __init__(self, backend: Callable[..., Any], dynamic: bool | None = None) -> None:
        self._whole, self._in_parts = (
            torch.compile(_entry(), backend=backend, dynamic=dynamic, fullgraph=is_whole) for is_whole in (True, False)
        )
        self._settings = SETTINGS | (UNLIMITED if dynamic is False else {})
        self._has_breaks = False

    def __call__(
        self, current: Visit, module: Any, function: Any, args: Any, kwargs: Any, may_break: bool = True
    ) -> Any:
        token = visit.set(current)
        try:
            with torch.no_grad(), torch._dynamo.config.patch(self._settings):
                if (
                    not (self._has_breaks and may_break)
                    and torch._C._len_torch_dispatch_stack() == 0
                    and not torch._dynamo.config.disable
                ):
                    try:
                        with _for_inference(module, False):
                            return self._whole(function, args, kwargs)
                    except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit):
                        self._has_breaks |= may_break  # found while tracing, so nothing has run
                if not may_break:
                    raise NotOneGraph
                with _for_inference(module, True):
                    return self._in_parts(function, args, kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise InputError(f"torch.compile cannot trace the module on these inputs: {error}") from error
        finally:
            visit.reset(token)


def _entry() -> Callable[..., Any]:
    """Dynamo keeps its graphs, and which sizes have varied, for each code object and name."""

    def entry(function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return types.FunctionType(entry.__code__.replace(co_name=f"entry_{next(_entries)}"), globals())


@contextmanager
def _for_inference(module: Any, has_breaks: bool) -> Iterator[None]:
    """Changes attributes of its parts until the last thread that is in a call of them has left."""
    parts = [module]
    for part in parts:
        if part is not None and (inner := vars(part)["_modules"]):
            parts += inner.values()
    with _changing:
        dicts = [vars(part) for part in parts if part is not None]
        changed: list[tuple[Any, str, Any]] = [
            (own, "training", False)
            for own in dicts
            if own.get("training") or (_calls and (id(own), "training") in _calls)
        ]
        for leaf in (part for part in parts if isinstance(part, LEAVES)) if has_breaks else ():
            if "forward" not in (own := vars(leaf)) or (id(own), "forward") in _calls:
                changed.append((own, "forward", types.MethodType(_leaf, leaf)))
        for own, name, value in changed:
            own[name] = value
            _calls[id(own), name] += 1
    try:
        yield
    finally:
        with _changing:
            for own, name, _ in changed:
                _calls[key := (id(own), name)] -= 1
                if not _calls[key]:
                    del _calls[key]
                    own.update(training=True) if name == "training" else own.pop(name)


def _leaf(module: Any, *args: Any, **kwargs: Any) -> Any:
    """After a graph break in a loop, Dynamo starts afresh only in a function that is not torch.nn's own."""
    return type(module).forward(module, *args, **kwargs)


def plain_module(module: Any) -> Any:
    """Without what torch.compile or `patch` has put around it."""
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"a torch.nn.Module is needed, not {type(module).__name__}")
    module = getattr(module, "_orig_mod", module)
    module = getattr(module, "_gputune_plain", module)
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("a TorchScript module cannot be traced")
    return module


def _stand_in(module: Any) -> Any:
    """A copy in evaluation mode that shares the parameters."""
    # Pruning and weight_norm leave tensors that are computed from parameters, which deepcopy refuses.
    values = (value for part in module.modules() for value in vars(part).values())
    copies = {id(value): value.detach().clone() for value in values if torch.is_tensor(value) and not value.is_leaf}
    copies |= {id(each): each for each in module.parameters() if type(each) is torch.nn.Parameter}
    try:
        made = copy.deepcopy(module, copies)
    except Exception as error:
        raise InputError(f"cannot copy the module to trace it: {error}") from error
    for part in made.modules():
        part.training = False  # as `eval` may do more, such as merging into the parameters
    return made


@contextmanager
def rehearsal(module: Any, example_inputs: Any) -> Iterator[tuple[Any, Any, Any]]:
    """A module and arguments with which a call changes nothing: no state, no input, and no random generator."""
    if isinstance(example_inputs, Mapping):
        arguments: Any = (), dict(example_inputs)
    else:
        arguments = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,), {}
    tensors = [each for each in torch.utils._pytree.tree_leaves(arguments) if isinstance(each, torch.Tensor)]
    stand_in = _stand_in(plain_module(module))
    try:
        with torch.random.fork_rng({each.device.index for each in tensors if each.is_cuda}):
            yield stand_in, *copy.deepcopy(arguments, {id(each): each.detach().clone() for each in tensors})
    except (RuntimeError, TypeError, IndexError, AssertionError) as error:
        raise InputError(f"cannot trace the module on these inputs: {type(error).__name__}: {error}") from error
