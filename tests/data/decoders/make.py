"""Wrote the tiny decoders beside it, with random weights, using optimum-onnx 0.1 and transformers 4.57."""

import lzma
import tempfile
from pathlib import Path

import torch
import transformers
from optimum.exporters.onnx import main_export

SHARED = {"vocab_size": 48, "hidden_size": 16, "num_hidden_layers": 2, "max_position_embeddings": 128}
SHARED |= {"initializer_range": 0.4, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = SHARED | {"intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "llama": transformers.LlamaConfig(**GROUPED),
    "qwen2": transformers.Qwen2Config(**GROUPED),
    "mistral": transformers.MistralConfig(**GROUPED, sliding_window=4),
    "gpt2": transformers.GPT2Config(**SHARED, n_head=2, n_inner=24),
}

for name, config in CONFIGS.items():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases and norms start as zeros and ones
            parameter.data += 0.2 * torch.randn_like(parameter)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        main_export(folder, Path(folder, "onnx"), task="text-generation-with-past")
        exported = Path(folder, "onnx", "model.onnx").read_bytes()
    Path(__file__).with_name(f"{name}.onnx.xz").write_bytes(lzma.compress(exported))
