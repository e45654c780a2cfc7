"""Within one `generate()`, repeats a token's graph without Dynamo, whose guards cost more than a small model's kernels.

The guards look at the model, which only code of the user's own could change meanwhile. So there must be none.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.modules import module as modules

from gputune.frontend.torch.calls import Visit

KNOWN_CODE = ("torch.nn.", "transformers.", "gputune.")
CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "custom_generate")


def stays_as_it_is(model: Any, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """During a `generate` with these arguments."""
    if (
        args[2:]
        or any(map(kwargs.get, CALLBACKS))
        or modules._global_forward_pre_hooks
        or modules._global_forward_hooks
    ):
        return False
    return all(
        type(part).__module__.startswith(KNOWN_CODE)
        and not (part._forward_pre_hooks or part._forward_hooks or "forward" in vars(part))
        for part in model.modules()
    )


def _form(kwargs: Mapping[str, Any]) -> list[Any]:
    """A container may hold anything, so it equals no other."""
    plain: Any = {name: object() if isinstance(x, list | tuple | Mapping) else x for name, x in kwargs.items()}
    return [(name, (x.shape, x.stride(), x.dtype, x.device) if torch.is_tensor(x) else x) for name, x in plain.items()]


class Replay:
    def __init__(self) -> None:
        self._form: list[Any] | None = None

    def __call__(self, current: Visit, call: Callable[[Mapping[str, Any]], Any], kwargs: Mapping[str, Any]) -> Any:
        if (form := _form(kwargs)) != self._form:
            self._form, current.calls = None, []
            result = call(kwargs)
            self._form = form if len(current.calls) == 1 and self._learn(kwargs, result, *current.calls[0]) else None
            self._graphs = current.graphs
            return result
        outputs = self._graph(*(kwargs[name] if name else arg for name, arg in self._args))
        current.graphs = self._graphs
        return self._kind(**{key: each if at is None else outputs[at] for key, (at, each) in self._results.items()})

    def _learn(self, kwargs: Mapping[str, Any], result: Any, graph: Any, args: Any, outputs: Any) -> bool:
        """Whether the graph took the call's tensors as they were, and gave all of its results but the cache."""
        tensors = [name for name, each in kwargs.items() if torch.is_tensor(each)]
        names, places = {id(kwargs[name]): name for name in tensors}, {id(x): at for at, x in enumerate(outputs)}
        self._graph, self._kind = graph, type(result)
        self._args = [(names.get(id(arg)), arg) for arg in args]
        if not isinstance(result, Mapping) or {name for name, _ in self._args} - {None} != set(tensors):
            return False
        self._results = {key: (places.get(id(each)), each) for key, each in result.items()}
        kept = {id(each) for each in kwargs.values() if not torch.is_tensor(each)}
        return all(at is not None or id(each) in kept for at, each in self._results.values())
