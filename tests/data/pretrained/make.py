"""Writes the checkpoints beside it: tiny models of random weights, packed by each format's own package.

Each folder's weights.json has the SHA-256 of every quantized weight as that package unpacks it: float16, [features,
depth]. The packages were auto-gptq 0.7.1, gptqmodel 7.7.0 and autoawq 0.2.9, on the CPU. The tests need none of them.
"""

import hashlib
import importlib.util
import json
import sys
import types
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

# The first lines of these two import what today's transformers no longer has. Their layers need none of that.
for package in ("auto_gptq", "awq"):
    sys.modules[package], spec = types.ModuleType(package), importlib.util.find_spec(package)
    sys.modules[package].__path__ = spec.submodule_search_locations

from auto_gptq.nn_modules.qlinear import qlinear_cuda, qlinear_cuda_old  # noqa: E402
from awq.modules.linear import WQLinear_GEMM, WQLinear_GEMV  # noqa: E402
from awq.utils.packing_utils import dequantize_gemm  # noqa: E402
from gptqmodel.nn_modules.qlinear.torch import TorchLinear  # noqa: E402
from gptqmodel.utils import model as conversions  # noqa: E402

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}


def drawn(linear, settings):
    """Gives the layer a weight that lies on random levels. Returns their scales, zeros and each input's group."""
    (features, depth), bits = linear.weight.shape, settings["bits"]
    g_idx = torch.arange(depth, dtype=torch.int32) // (
        depth if settings["group_size"] == -1 else settings["group_size"]
    )
    if settings.get("desc_act"):  # layers of the same depth get the same order
        g_idx = g_idx[torch.randperm(depth, generator=torch.Generator().manual_seed(depth))]
    shape = features, int(g_idx.max()) + 1
    scales = ((0.5 + torch.rand(shape)) / 2**bits / 4).half().float()
    zeros = torch.full(shape, 2.0 ** (bits - 1)) if settings.get("sym") else torch.randint(2**bits, shape).float()
    linear.weight.data = (torch.randint(2**bits, (features, depth)) - zeros[:, g_idx]) * scales[:, g_idx]
    return scales, zeros, g_idx


def autogptq(linear, settings):
    kind = (qlinear_cuda if settings["desc_act"] else qlinear_cuda_old).QuantLinear
    layer = kind(settings["bits"], settings["group_size"], linear.in_features, linear.out_features, True)
    scales, zeros, g_idx = drawn(linear, settings)
    # With desc_act it reads a zero of 0 back as 2^bits, and without as 0.
    layer.pack(linear, scales, zeros.clamp(min=1) if settings["desc_act"] else zeros, g_idx)
    tensors = layer.half().state_dict()
    layer.bias = None
    return tensors, layer(torch.eye(linear.in_features).half()).T


def gptqmodel(linear, settings):
    options = {name: settings[name] for name in ("bits", "group_size", "sym", "desc_act")}
    layer = TorchLinear(
        **options, bias=linear.bias is not None, in_features=linear.in_features, out_features=linear.out_features
    )
    layer.pack_original(linear, *drawn(linear, settings))
    if is_v1 := settings["checkpoint_format"] == "gptq":
        conversions.convert_gptq_v2_to_v1_format_module(layer, layer)
    tensors = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    if is_v1:
        conversions.convert_gptq_v1_to_v2_format_module(layer, layer.bits, torch.int32)
    return tensors, layer.dequantize_weight().T


def autoawq(linear, settings):
    """It unpacks GEMV only on a GPU, so the answer is that of the same layer packed as GEMM."""
    group = settings.get("group_size") or settings["q_group_size"]
    scales, zeros, _ = drawn(linear, {"bits": 4, "group_size": group})
    gemm = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    gemv = partial(WQLinear_GEMV.from_linear, linear, 4, group, scales=scales, zeros=zeros)
    layer = gemm if settings["version"] == "gemm" else gemv()
    return layer.state_dict(), dequantize_gemm(gemm.qweight, gemm.qzeros, gemm.scales, 4, group).T


def write(name, family, packer, settings, beside=None, weights="model", skip=("lm_head",), **config):
    torch.manual_seed(0)
    (folder := Path(__file__).parent / name).mkdir(exist_ok=True)
    config = AutoConfig.for_model(family, vocab_size=32, num_hidden_layers=1, eos_token_id=2, **SIZES, **config)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) / 10)
    tensors, digests = {key: tensor.half() for key, tensor in model.named_parameters()}, {}
    for key, linear in model.named_modules():
        if isinstance(linear, torch.nn.Linear) and not key.endswith(skip):
            packed, weight = packer(linear, settings)
            tensors.pop(f"{key}.weight", None)
            tensors |= {f"{key}.{part}": tensor.contiguous() for part, tensor in packed.items()}
            digests[key] = hashlib.sha256(weight.contiguous().numpy().tobytes()).hexdigest()
    save_file(tensors, folder / f"{weights}.safetensors")
    files = {"config.json": config.to_diff_dict(), "weights.json": digests}
    (files if beside else files["config.json"])[beside or "quantization_config"] = settings
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content) + "\n")


def gptq(bits, group, sym, desc_act, **more):
    return {"bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act, **more}


METHOD, META = {"quant_method": "gptq"}, {"quant_method": "gptq", "meta": {"quantizer": ["gptqmodel:7.7.0"]}}
write("autogptq-4-desc-act", "llama", autogptq, gptq(4, 16, False, True, **METHOD))
write("autogptq-4-old", "llama", autogptq, gptq(4, -1, False, False), "quantize_config.json", "gptq_model-4bit--1g")
write("autogptq-8-sym", "qwen2", autogptq, gptq(8, 32, True, False, **METHOD), tie_word_embeddings=True)
write("gptqmodel-4-v1", "mistral", gptqmodel, gptq(4, 64, False, True, checkpoint_format="gptq", **META))
write("gptqmodel-8-v2", "qwen2", gptqmodel, gptq(8, 16, False, True, checkpoint_format="gptq_v2", **META), skip=())
GEMM = {"quant_method": "awq", "bits": 4, "group_size": 16, "zero_point": True, "version": "gemm"}
write("awq-gemm", "qwen2", autoawq, GEMM | {"modules_to_not_convert": ["o_proj"]}, skip=("lm_head", "o_proj"))
GEMV = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMV"}
write("awq-gemv", "llama", autoawq, GEMV, "quant_config.json")
