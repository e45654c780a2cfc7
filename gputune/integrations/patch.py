"""`lib.patch`: a copy of a PyTorch module, of a subclass whose calls go through our torch.compile back end."""

import copy
import functools
import types
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from gputune.core.errors import Error
from gputune.frontend.torch.calls import Visit, compiled_caller, inference_copy, rehearsal
from gputune.integrations.torch_rewrite import PatchedLayer, listed

if TYPE_CHECKING:
    from gputune.api.library import Library


def patch(library: "Library", module: Any, example_inputs: Any, options: Mapping[str, Any]) -> Any:
    library.backend.with_options(options)
    patched = _patched(library, inference_copy(module), options)
    if example_inputs is not None:
        patched._gputune_rehearse(example_inputs)
    return patched


def _patched(library: "Library", plain: Any, options: Mapping[str, Any]) -> Any:
    """It shares all its attributes with `plain`, which is what gets traced."""
    call = compiled_caller(library.backend.with_options(options))
    latest: list[Any] = [None]  # the verdicts and lengths of the last call's graphs
    base, plain_forward = type(plain), plain.forward

    def run(current: Visit, function: Any, args: Any, kwargs: Any) -> Any:
        result = call(current, function, args, kwargs)
        latest[0] = current.graphs
        if not current.graphs:
            library.backend.warn([f"all of a call of {base.__name__}, in which torch.compile found no graph"])
        return result

    def is_ours(self: Any) -> bool:
        """A slice of a Sequential, or from_pretrained, makes another instance of the class. That one is ordinary."""
        return vars(self) is vars(plain)

    def entry(self: Any, function: Any, ordinary: Any, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not is_ours(self):  # an outer trace takes it in
            return ordinary(self, *args, **kwargs)
        return run(Visit(self), function, args, kwargs)

    def rehearse(self: Any, example_inputs: Any) -> None:
        with rehearsal(plain, example_inputs) as (stand_in, args, kwargs):
            run(Visit(self, is_rehearsal=True), stand_in, args, kwargs)

    def layers(self: Any) -> list[PatchedLayer]:
        """Which layers ran on gputune's kernels in the latest call, and why the others did not."""
        if latest[0] is None or not is_ours(self):
            raise Error("the layers depend on the input shapes: call the module first, or give patch example_inputs")
        return [layer for graph in latest[0] for layer in listed(library.backend.loader, *graph)]

    @functools.wraps(base.forward)  # generate() reads its signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return entry(self, plain_forward, base.forward, args, kwargs)

    def apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Behind `.to` and its like, which must free the old weights."""
        base._apply(self, *args, **kwargs)
        library.backend.forget_stale()
        return self

    def unpatched(self: Any) -> Any:
        return plain if is_ours(self) else _sharing(base, self)

    members = {
        "__module__": base.__module__,
        "__call__": lambda self, *args, **kwargs: entry(self, plain, base.__call__, args, kwargs),
        "__deepcopy__": lambda self, memo: _patched(library, copy.deepcopy(unpatched(self), memo), options),
        "__reduce_ex__": lambda self, protocol: (_patched, (library, unpatched(self), options)),
        "forward": forward,
        "gputune_layers": property(layers),
        "_apply": apply,
        "_gputune_plain": property(unpatched),
        "_gputune_rehearse": rehearse,
    }
    if not hasattr(plain, "layers"):
        members["layers"] = members["gputune_layers"]
    return _sharing(types.new_class(base.__name__, (base,), exec_body=lambda body: body.update(members)), plain)


def _sharing(cls: Any, module: Any) -> Any:
    twin = object.__new__(cls)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin
