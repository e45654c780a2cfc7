"""Decoders with random weights: transformers' Llama, or without that package, the same model in plain PyTorch."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from gputune.integrations.pretrained.packed import PackedLinear


class Sizes(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int


SMOL_135M, LLAMA_8B = Sizes(576, 1536, 30, 9, 3, 49152), Sizes(4096, 14336, 32, 32, 8, 128256)


def rotated(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, hidden, self.head = *sizes[:2], sizes.hidden_size // sizes.num_attention_heads
        self.first, self.second = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        outputs = (width, *[sizes.num_key_value_heads * self.head] * 2, width, hidden, hidden)
        self.q, self.k, self.v, self.output, self.gate, self.up = (nn.Linear(width, size, False) for size in outputs)
        self.down = nn.Linear(hidden, width, False)

    def forward(self, x: Any, angles: tuple[Any, Any], mask: Any, places: Any, keys: Any, values: Any) -> Any:
        y = self.first(x)
        q, k, v = (part(y).unflatten(-1, (-1, self.head)).transpose(1, 2) for part in (self.q, self.k, self.v))
        q, k = rotated(q, *angles), rotated(k, *angles)
        keys, values = keys.index_copy_(2, places, k), values.index_copy_(2, places, v)
        y = functional.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)
        y = self.second(x := x + self.output(y.transpose(1, 2).flatten(2)))
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


class Decoder(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, words, self.key_heads = sizes.hidden_size, sizes.vocab_size, sizes.num_key_value_heads
        self.embed_tokens, self.norm = nn.Embedding(words, width), nn.RMSNorm(width, 1e-5)
        self.blocks = nn.ModuleList(Block(sizes) for _ in range(sizes.num_hidden_layers))
        self.lm_head, self.head = nn.Linear(width, words, False), self.blocks[0].head

    def forward(self, ids: Any, start: Any, caches: list[Any]) -> Any:
        x, places = self.embed_tokens(ids), torch.arange(ids.shape[1], device=ids.device) + start
        angles = (places[:, None] * 1e5 ** -torch.linspace(0, 1, self.head // 2, device=ids.device)).repeat(1, 2)
        turns = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        mask = torch.arange(caches[0][0].shape[2], device=ids.device) <= places[:, None]
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, turns, mask, places, *cache)
        return self.lm_head(self.norm(x[:, -1:]))

    def generate(self, ids: Any, max_new_tokens: int, **settings: Any) -> Any:
        """Greedily. As in transformers, the host waits for each token."""
        shape = len(ids), self.key_heads, (ids.shape[1] + max_new_tokens) // 128 * 128 + 128, self.head
        caches = [[self.norm.weight.new_zeros(shape) for _ in "kv"] for _ in range(len(self.blocks))]
        tokens, start = [ids], ids.new_zeros(())
        for _ in range(max_new_tokens):
            tokens.append(self(tokens[-1], start, caches).argmax(-1))
            start += tokens[-2].shape[1]
            tokens[-1].cpu()
        return torch.cat(tokens, 1)


def random_llama(sizes: Sizes, device: Any, from_transformers: bool) -> Any:
    """In float16."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device(device):
            if not from_transformers:
                return Decoder(sizes).eval()
            from transformers import LlamaConfig, LlamaForCausalLM

            return LlamaForCausalLM(LlamaConfig(**sizes._asdict(), eos_token_id=None)).eval()
    finally:
        torch.set_default_dtype(usual)


def pack_randomly(model: Any) -> None:
    """Gives its blocks 4-bit weights, in groups of 128."""
    for name, linear in list(model.named_modules()):
        if isinstance(linear, nn.Linear) and name != "lm_head":
            with torch.device(linear.weight.device):
                packed = PackedLinear(*linear.weight.shape, 4, 128, linear.weight.dtype)
            packed.codes.random_(256)
            packed.scales[..., 0], packed.scales[..., 1] = linear.weight.float().std() / 4.6, 8
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, packed)
