"""Builds a checkpoint's model with no weights, gives it memory, and fills that."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, GenerationConfig

from gputune.backend.gpu import Gpu
from gputune.core.dtype import dtype_name
from gputune.core.errors import Error, InputError, shown
from gputune.core.files import PathLike
from gputune.integrations.pretrained.files import Files, Stored, pieces, read_json, stored_tensors
from gputune.integrations.pretrained.matching import match
from gputune.integrations.pretrained.scheme import read_scheme

STORED_DTYPES = {"F16": "float16", "BF16": "bfloat16"}


@torch.inference_mode(False)  # type: ignore[untyped-decorator]
@torch.no_grad()  # type: ignore[untyped-decorator]
def load_model(source: PathLike, dtype: Any, revision: str | None, gpu: Gpu | None) -> Any:
    dtype, files = None if dtype is None else dtype_name(dtype), Files(source, revision)
    if not files.find("config.json"):
        raise InputError(f"{source} has no config.json; gputune reads Hugging Face's own format, and not GGUF")
    settings = read_json(files.folder / "config.json")
    scheme, config = read_scheme(files, settings), _config(files, settings.get("model_type"))
    tensors = stored_tensors(files)
    stored = next((STORED_DTYPES[one.dtype] for one in tensors if one.dtype in STORED_DTYPES), "float32")
    config.dtype = dtype or ("float16" if scheme else config.dtype or stored)
    with _blaming(files, "config.json"), torch.device("meta"):
        # A config may name these implementations as repositories on the hub, whose code would then run.
        model = AutoModelForCausalLM.from_config(
            config, trust_remote_code=False, attn_implementation=None, experts_implementation=None
        )
    if files.find("generation_config.json"):
        with _blaming(files, "generation_config.json"):
            model.generation_config = GenerationConfig.from_dict(read_json(files.folder / "generation_config.json"))
    model.name_or_path = model.config.name_or_path = str(source)
    plain, layers = match(model, tensors, scheme, files.folder)
    device = gpu.torch_device(torch) if gpu else torch.device("cpu")
    try:
        _allocate(model, device)
        for name, stored_tensor in plain.items():
            _fill(model.get_parameter_or_buffer(name), stored_tensor)
        for layer, stored_layer in layers.items():
            stored_layer.fill(layer)
    except torch.OutOfMemoryError as error:
        raise Error(f"the model does not fit in the memory of {device}: {error}") from None
    return model.eval()


def _config(files: Files, kind: Any) -> Any:
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        raise InputError(
            f"transformers does not know the model_type {shown(kind)} of {files.folder}, "
            "and gputune runs no code from a checkpoint"
        )
    with _blaming(files, "config.json"):
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{files.folder} holds a {kind}, which is no causal language model")
    return config


@contextmanager
def _blaming(files: Files, name: str) -> Iterator[None]:
    """A bad setting raises whatever its first use in transformers does."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"transformers cannot use {files.folder / name}: {type(error).__name__}: {error}") from error


def _allocate(model: Any, device: Any) -> None:
    """All at once, so that a model that is too large fails before any weight is read."""
    needed = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    if needed > (free := _free_bytes(device)):
        raise Error(f"the model needs {needed / 2**30:.3g} GiB of memory, and {device} has {free / 2**30:.3g} GiB free")
    saved = model.state_dict(keep_vars=True)
    _give_memory([buffer for name, buffer in model.named_buffers() if name not in saved and buffer.is_meta], device)
    model.initialize_weights()  # computes those buffers, such as the rotary frequencies; the rest has no memory yet
    _give_memory([tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_meta], device)
    model.to(device)


def _give_memory(tensors: list[Any], device: Any) -> None:
    """Each stays the same object, so tied weights stay tied."""
    for tensor in tensors:
        empty = torch.empty_like(tensor, device=device)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        torch.utils.swap_tensors(tensor, torch.nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty)


def _free_bytes(device: Any) -> int:
    if device.type == "cpu":
        return int(psutil.virtual_memory().available)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


def _fill(tensor: Any, stored: Stored) -> None:
    for rows in pieces(stored.shape):
        tensor[rows] = stored.mapped()[rows]
