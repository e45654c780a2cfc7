"""Pairs each of a model's weights with a checkpoint's tensors, and refuses a checkpoint that leaves any of either."""

import re
from pathlib import Path
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from gputune.core.errors import InputError
from gputune.integrations.pretrained.files import FLOATS, Stored, pieces
from gputune.integrations.pretrained.layouts import StoredLayer
from gputune.integrations.pretrained.packed import DepthOrder, PackedLinear
from gputune.integrations.pretrained.scheme import Scheme

# Constants that older releases of transformers saved, and that models now compute.
COMPUTED = r"\.(inv_freq|position_ids|masked_bias|causal_mask|(attn|attention)\.bias)$"
PACKED = r"\.(qweight|qzeros|scales|g_idx)$"


def match(
    model: Any, tensors: list[Stored], scheme: Scheme | None, folder: Path
) -> tuple[dict[str, Stored], dict[PackedLinear, StoredLayer]]:
    """What to fill the model with, which is on the meta device. Its quantized layers become packed ones."""
    left = _Tensors(model, tensors, folder)
    layers, orders = {}, dict[bytes, DepthOrder]()
    for name in [name.removesuffix(".qweight") for name in left if name.endswith(".qweight")]:
        if scheme is None:
            raise InputError(f"{folder} has quantized tensors, and neither a quantization_config nor a file of one")
        layer, stored = _packed_layer(model, name, left, scheme)
        layers[layer] = stored
        if (order := stored.order(layer)) is not None:
            layer.sorting = orders.setdefault(order.numpy().tobytes(), DepthOrder(order))
    plain = _plain_tensors(model, left)
    ignored = "|".join([COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())])
    if unused := [stored.name for name, stored in left.items() if not re.search(ignored, name)]:
        raise InputError(f"the model that the config of {folder} describes has no place for {_listed(unused)}")
    return plain, layers


class _Tensors(dict[str, Stored]):
    """By the model's names for them, which have changed between releases of transformers."""

    def __init__(self, model: Any, tensors: list[Stored], folder: Path) -> None:
        self.folder, names = folder, model.state_dict()
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        joins = [rule for rule in rules if rule not in renamings]
        for stored in tensors:
            weight = re.sub(PACKED, ".weight", stored.name)
            name, joined = rename_source_key(weight, renamings, joins, model.base_model_prefix, names)
            if weight in names and name not in names:
                name = weight
            elif joined:
                raise InputError(
                    f"transformers rearranges {stored}, as it does a mixture's experts, and gputune does not; "
                    "load the model with transformers, and give it to lib.patch"
                )
            if weight != stored.name:
                name = name.removesuffix("weight") + stored.name.rpartition(".")[2]
            if (first := self.setdefault(name, stored)) is not stored:
                raise InputError(f"{first} and {stored} are for the same weight")

    def take(self, name: str) -> Stored:
        if name not in self:
            raise InputError(f"{self.folder} lacks the tensor {name}")
        return self.pop(name)


def _packed_layer(model: Any, name: str, left: _Tensors, scheme: Scheme) -> tuple[PackedLinear, StoredLayer]:
    qweight, qzeros, scales = (left.take(f"{name}.{part}") for part in ("qweight", "qzeros", "scales"))
    g_idx = left.take(f"{name}.g_idx") if scheme.desc_act and scheme.group else left.pop(f"{name}.g_idx", None)
    try:
        linear = model.get_submodule(name)
    except AttributeError:
        linear = None
    if linear is None or type(linear).forward not in (torch.nn.Linear.forward, Conv1D.forward):
        raise InputError(f"the model that the config describes has no plain linear layer for {qweight}")
    features, depth = (linear.weight.T if isinstance(linear, Conv1D) else linear.weight).shape
    with torch.device("meta"):
        layer = PackedLinear(features, depth, scheme.bits, scheme.group or -(-depth // 8) * 8, linear.weight.dtype)
    (stored := StoredLayer(scheme, qweight, qzeros, scales, g_idx)).check(layer)
    layer.bias = linear.bias
    if layer.bias is None and f"{name}.bias" in left and not left[f"{name}.bias"].mapped().any():
        del left[f"{name}.bias"]  # AutoGPTQ gave every layer one
    model.set_submodule(name, layer)
    return layer, stored


def _plain_tensors(model: Any, left: _Tensors) -> dict[str, Stored]:
    """One of several tied weights is enough. As in transformers, those that are stored and differ are untied."""
    packed = {id(buffer) for one in model.modules() if isinstance(one, PackedLinear) for buffer in one.buffers()}
    wanted = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if id(tensor) not in packed}
    plain, sources = {}, dict[int, Stored]()
    for name in [name for name in wanted if name in left]:
        stored, tensor = left.take(name), wanted[name]
        stored.check(tuple(tensor.shape), FLOATS if tensor.is_floating_point() else ("I32", "I64", "BOOL"))
        if (first := sources.setdefault(id(tensor), stored)) is not stored:
            if all(torch.equal(first.mapped()[rows], stored.mapped()[rows]) for rows in pieces(stored.shape)):
                continue
            owner, _, member = name.rpartition(".")
            setattr(model.get_submodule(owner), member, torch.nn.Parameter(torch.empty_like(tensor)))
        plain[name] = stored
    if missing := [name for name, tensor in wanted.items() if id(tensor) not in sources]:
        raise InputError(f"{left.folder} lacks {_listed(missing)}")
    return plain


def _listed(names: list[str]) -> str:
    return f"the tensor {names[0]}" + (f" and {len(names) - 1} more" if names[1:] else "")
