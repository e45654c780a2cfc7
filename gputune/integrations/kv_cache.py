"""Lets a Hugging Face model's DynamicCache grow in place, so that every new token runs the same graph.

The user's cache stays a DynamicCache, whose keys and values become views of longer buffers. The model is given those
buffers, as it would be a StaticCache's. A buffer only ever gains rows: a cache that was cut or reordered gets new ones.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

ROOM = 256  # tokens, by which buffers grow. Moving a cache takes as long as reading it for two

Call = Callable[[Mapping[str, Any], Any], Any]  # of the keywords, and of an object that lives as long as the buffers
_buffers: Any = WeakIdKeyDictionary()  # by the first keys of the user's cache, so that they go when those do


class _Rows:
    """What the layers that hold the same tokens share."""

    def __init__(self, offset: int, capacity: int, device: Any) -> None:
        self.offset, self.capacity = offset, capacity  # the first token, and how many fit
        self.start = torch.zeros((), dtype=torch.long, device=device)  # the new token's row


class _Layer(DynamicLayer):  # type: ignore[misc]
    is_compileable = True

    def __init__(self, layer: Any, rows: _Rows, seen: Any) -> None:
        super().__init__()
        self.rows, self.seen, self.is_sliding, self.is_initialized = rows, seen, layer.is_sliding, True
        self.keys, self.values = (
            torch.nn.functional.pad(each, (0, 0, 0, rows.capacity - each.shape[2])).contiguous()
            for each in (layer.keys, layer.values)
        )
        for buffer in (self.keys, self.values):
            torch._dynamo.maybe_mark_dynamic(buffer, 2)

    def update(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        places = torch.arange(keys.shape[2], device=keys.device) + self.rows.start
        return self.keys.index_copy_(2, places, keys), self.values.index_copy_(2, places, values)

    def get_seq_length(self) -> Any:
        return self.seen

    def get_mask_sizes(self, *args: Any) -> tuple[int, int]:
        return self.keys.shape[2], self.rows.offset

    def show(self, layer: Any, length: int) -> None:
        """Gives the user's layer what it would hold after that many tokens."""
        first = max(0, length - layer.sliding_window + 1 - self.rows.offset) if self.is_sliding else 0
        count = length - self.rows.offset - first
        layer.keys, layer.values = self.keys.narrow(2, first, count), self.values.narrow(2, first, count)
        if self.is_sliding:
            layer.cumulative_length = length


class _Buffers:
    def __init__(self, layers: Sequence[Any]) -> None:
        self.length, device = layers[0].get_seq_length(), layers[0].keys.device
        counts = {layer.keys.shape[2] for layer in layers}
        with torch.inference_mode(False), torch.no_grad():
            self.seen = torch.zeros((), dtype=torch.long, device=device)
            self.rows = {n: _Rows(self.length - n, ((n + 1) // ROOM + 1) * ROOM, device) for n in counts}
            self.cache = Cache(layers=[])
            for layer in layers:  # each frees its old tensors before the next has new ones
                self.cache.layers.append(own := _Layer(layer, self.rows[layer.keys.shape[2]], self.seen))
                own.show(layer, self.length)
        self.shown = list(map(weakref.ref, _tensors(layers)))

    def serve(self, layers: Sequence[Any]) -> bool:
        has_room = all(self.length < rows.offset + rows.capacity for rows in self.rows.values())
        return has_room and list(map(id, _tensors(layers))) == [id(each()) for each in self.shown]

    def step(self, call: Call, kwargs: Mapping[str, Any], name: str) -> Any:
        """`name` is the keyword of the user's cache."""
        given, cache = {**kwargs, name: self.cache}, kwargs[name]
        self.seen.fill_(self.length)
        for rows in self.rows.values():
            rows.start.fill_(self.length - rows.offset)
        # Then no size changes from token to token. Without positions, a model may count them on the mask.
        if (mask := kwargs.get("attention_mask")) is not None and kwargs.get("position_ids") is not None:
            end = max(rows.offset + rows.capacity for rows in self.rows.values())
            given["attention_mask"] = mask = torch.nn.functional.pad(mask, (0, end - mask.shape[1]))
            torch._dynamo.maybe_mark_dynamic(mask, 1)
        result = call(given, self)
        self.length += 1
        for own, layer in zip(self.cache.layers, cache.layers, strict=True):
            own.show(layer, self.length)
        self.shown = list(map(weakref.ref, _tensors(cache.layers)))
        if isinstance(result, tuple):
            return tuple(cache if each is self.cache else each for each in result)
        for key in [key for key, each in result.items() if each is self.cache]:
            result[key] = cache
        return result


def _tensors(layers: Sequence[Any]) -> list[Any]:
    return [each for layer in layers for each in (layer.keys, layer.values)]


def step(model: Any, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Makes the call with other keywords, if it adds one token to a DynamicCache. Gives None otherwise."""
    name = next((name for name, each in kwargs.items() if type(each) is DynamicCache), "")
    if not name or not (cache := kwargs[name]).layers or getattr(cache.layers[0], "keys", None) is None:
        return None
    known = _buffers.pop(cache.layers[0].keys, None)
    if not _is_one_token(model, args, kwargs, cache.get_seq_length()) or cache.offloading:
        return None
    if any(getattr(layer, "record_past", False) for layer in cache.layers):
        return None
    if not (known and known.serve(cache.layers)):
        if not all(_is_plain(layer, cache) for layer in cache.layers):
            return None
        del known
        known = _Buffers(cache.layers)
    result = known.step(call, kwargs, name)
    _buffers[cache.layers[0].keys] = known
    return result


def _is_one_token(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], length: int) -> bool:
    """For a model that says that it takes a StaticCache, in a call whose results do not show the cache's length."""
    if not getattr(model, "_can_compile_fullgraph", False) or len(args) > 1 or not length:
        return False
    tokens = [each for each in (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if each is not None]
    mask, config = kwargs.get("attention_mask"), model.config
    return (
        [each.shape[1:2] for each in tokens] == [(1,)]
        and (mask is None or (torch.is_tensor(mask) and mask.shape[1:] == (length + 1,)))
        and config._attn_implementation in ("sdpa", "eager")
        and kwargs.get("use_cache") is not False
        and not (kwargs.get("output_attentions") or config.output_attentions)
    )


def _is_plain(layer: Any, cache: Any) -> bool:
    is_known = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
    return is_known and layer.get_seq_length() == cache.get_seq_length() and layer.keys.ndim == 4
