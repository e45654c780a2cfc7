"""`lib.patch`: a view of a PyTorch module and of all its parts, whose calls go through our torch.compile back end."""

import copy
import functools
import sys
import threading
import types
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch.nn.modules import module as modules
from torch.utils.weak import WeakIdKeyDictionary

from gputune.core.errors import Error
from gputune.frontend.torch.calls import Caller, NotOneGraph, Visit, plain_module, rehearsal
from gputune.graph.tasks import at_sizes
from gputune.integrations.backend import Options, PatchedLayer, Store
from gputune.integrations.replay import Replay, stays_as_it_is

if TYPE_CHECKING:
    from gputune.api.library import Library


def patch(library: "Library", module: Any, example_inputs: Any, options: Mapping[str, Any]) -> Any:
    shared = _Patch(library, plain := plain_module(module), options)
    if example_inputs is not None:
        with rehearsal(plain, example_inputs) as (stand_in, args, kwargs):
            shared.run(Visit(plain, Store(), is_rehearsal=True), stand_in, stand_in, args, kwargs)
    return shared.view(plain)


class _Patch:
    """What the views of one module's parts share."""

    def __init__(self, library: "Library", root: Any, options: Mapping[str, Any]) -> None:
        self.library, self.root, self.options = library, root, options
        self.store = Store()
        self.latest: list[Any] | None = None  # the layers and sizes of the last call's graphs
        self._backend = library.backend.with_options(Options.checked(**options))
        self._untraced: set[Any] = set()  # the kinds of call that are not one graph with a cache that grows in place
        self.generating = threading.local()
        self._callers: Any = WeakIdKeyDictionary()
        self._views: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def view(self, module: Any) -> Any:
        """Anything but a module comes back as it is."""
        if not isinstance(module := _plain(module), torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
            return module
        if (found := self._views.get(id(module))) is None:
            found = self._views[id(module)] = object.__new__(_view_class(module.__class__))
            for name, value in (("__dict__", vars(module)), ("_gputune_plain", module), ("_gputune_patch", self)):
                object.__setattr__(found, name, value)
        return found

    def run(self, current: Visit, module: Any, function: Any, args: Any, kwargs: Any) -> Any:
        # Dynamo has no guard on the hooks that all modules share.
        hooks = (*modules._global_forward_pre_hooks, *modules._global_forward_hooks)
        if hooks not in (callers := self._callers.setdefault(current.owner, {})):
            callers[hooks] = Caller(self._backend)
        call, result = functools.partial(callers[hooks], current, module, function, args), None
        has_caches = hasattr(sys.modules.get("transformers.cache_utils"), "DynamicSlidingWindowLayer")
        kind = type(module), *(name for name, each in kwargs.items() if each is not None and each is not False)
        if has_caches and kind not in self._untraced:
            from gputune.integrations.kv_cache import step

            def whole(given: Mapping[str, Any], buffers: Any) -> Any:
                traced = functools.partial(call, may_break=False)
                if args or (replays := getattr(self.generating, "replays", None)) is None:
                    return traced(given)
                return replays.setdefault(buffers, Replay())(current, traced, given)

            try:
                result = step(module, whole, args, kwargs)
            except NotOneGraph:
                self._untraced.add(kind)
        result = call(kwargs) if result is None else result
        self.latest = current.graphs
        if not current.graphs and next(module.parameters(), None) is not None:
            self.library.backend.warn(
                [f"all of a call of {type(module).__name__}, in which torch.compile found no graph"]
            )
        return result


class _Parts(MutableMapping[str, Any]):
    """A module's `_modules`, as views."""

    def __init__(self, modules: dict[str, Any], shared: _Patch) -> None:
        self._modules, self._shared = modules, shared

    def __getitem__(self, name: str) -> Any:
        return self._shared.view(self._modules[name])

    def __setitem__(self, name: str, module: Any) -> None:
        self._modules[name] = _plain(module)

    def __delitem__(self, name: str) -> None:
        del self._modules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)


class _View:
    """It shares its `__dict__` with the plain module, which is what gets traced."""

    __slots__ = ()
    _gputune_plain: Any
    _gputune_patch: _Patch
    training = property(lambda self: False)

    def __eq__(self, other: object) -> bool:
        """Hooks are given the plain module, and may look it up among views."""
        return self._gputune_plain is _plain(other)

    def __hash__(self) -> int:
        return hash(self._gputune_plain)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A slice of a Sequential, or from_pretrained, makes another instance. That one is of the plain class."""
        return cls.__bases__[1](*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._gputune_run(self._gputune_plain, args, kwargs)

    def _gputune_run(self, function: Any, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # an outer trace takes it in
            return function(*args, **kwargs)
        plain, shared = self._gputune_plain, self._gputune_patch
        return shared.run(Visit(plain, shared.store), plain, function, args, kwargs)

    @property
    def gputune_layers(self) -> list[PatchedLayer]:
        """Which layers ran on gputune's kernels in the latest call, and why the others did not."""
        latest, loader = self._gputune_patch.latest, self._gputune_patch.library.backend.loader
        if latest is None:
            raise Error("the layers depend on the input shapes: call the module first, or give patch example_inputs")
        found = []
        for layer, sizes in ((layer, sizes) for layers, sizes in latest for layer in layers):
            workload = layer.workload and loader.resolved(at_sizes(layer.workload, sizes))
            found.append(replace(layer, reason=layer.reason or loader.lookup(workload).found, workload=workload))
        return found

    @property
    def _modules(self) -> _Parts:
        return _Parts(self._gputune_plain._modules, self._gputune_patch)

    def __getattr__(self, name: str) -> Any:
        plain, shared = self._gputune_plain, self._gputune_patch
        if name == "layers" and plain is shared.root and not hasattr(plain, name):
            return self.gputune_layers
        return shared.view(getattr(plain, name))

    def __setattr__(self, name: str, value: Any) -> None:
        value = {key: _plain(part) for key, part in value.items()} if name == "_modules" else _plain(value)
        setattr(self._gputune_plain, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return patch, (self._gputune_patch.library, self._gputune_plain, None, self._gputune_patch.options)

    def __deepcopy__(self, memo: Any) -> Any:
        return patch(
            self._gputune_patch.library, copy.deepcopy(self._gputune_plain, memo), None, self._gputune_patch.options
        )

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Behind `.to` and its like, which must free the copies of frozen weights."""
        self._gputune_plain._apply(*args, **kwargs)
        self._gputune_patch.store = Store()
        return self


@functools.cache
def _view_class(base: Any) -> Any:
    @functools.wraps(base.forward)  # generate() reads its signature
    def forward(self: _View, *args: Any, **kwargs: Any) -> Any:
        return self._gputune_run(types.MethodType(base.forward, self._gputune_plain), args, kwargs)

    def generate(self: _View, *args: Any, **kwargs: Any) -> Any:
        own = self._gputune_patch.generating
        own.replays = WeakKeyDictionary() if stays_as_it_is(self._gputune_plain, args, kwargs) else None
        try:
            return base.generate(self, *args, **kwargs)
        finally:
            own.replays = None

    members = {"__module__": base.__module__, "__slots__": ("_gputune_plain", "_gputune_patch"), "forward": forward}
    if hasattr(base, "get_compiled_call"):  # with a static cache, generate() would turn to PyTorch's own compiler
        members["get_compiled_call"] = lambda self, *settings: self.__call__
    if hasattr(base, "_valid_auto_compile_criteria"):
        members["_valid_auto_compile_criteria"] = _counts_as_compiled
        members["generate"] = functools.wraps(base.generate)(generate)
    return types.new_class(base.__name__, (_View, base), exec_body=lambda body: body.update(members))


def _counts_as_compiled(view: Any, model_kwargs: Mapping[str, Any], settings: Any) -> bool:
    """generate() then queues each token before it waits for the last, so the host's time overlaps the GPU's.

    It cuts a cache that the user keeps after each token, which for a sliding window would mean a copy.
    """
    caches = (each for each in model_kwargs.values() if type(each).__name__ == "DynamicCache")
    if (cache := next(caches, None)) is None or settings.disable_compile or not hasattr(cache, "is_sliding"):
        return bool(view._gputune_plain._valid_auto_compile_criteria(model_kwargs, settings))
    is_kept = settings.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
    return not (is_kept and any(cache.is_sliding))


def _plain(value: Any) -> Any:
    return value._gputune_plain if isinstance(value, _View) else value
