"""Small random networks give the same values from PyTorch, from ONNX and from C, all over a range of sizes."""

import random
import warnings

import numpy as np
import pytest
from c_model import CModel

import gputune as gt

torch = pytest.importorskip("torch")
pytest.importorskip("onnx")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")
WIDTH, LENGTHS = 8, gt.Range(5, 16)


def attention(self, x):
    q, k, v = (part(x).reshape(x.shape[0], -1, 2, WIDTH // 2).transpose(1, 2) for part in self.linears)
    at = torch.arange(x.shape[1])
    scores = torch.where(at[:, None] >= at, q @ k.transpose(2, 3) / 2, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


# Each keeps the axes (batch, length, WIDTH).
BLOCKS = (
    attention,
    lambda self, x: x + F.gelu(self.linears[0](x)),
    lambda self, x: F.silu(self.linears[0](x)) * self.linears[1](x),
    lambda self, x: (x @ self.linears[0].weight * self.table[0] + self.table[1]).relu(),
    lambda self, x: F.layer_norm(x + self.linears[0](x), (WIDTH,), self.table[0], self.table[1]),
    lambda self, x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt(),
    lambda self, x: x + self.table[: x.shape[1]],
    lambda self, x: x[:, ::2],
    lambda self, x: x[:, :7].tanh(),
    lambda self, x: torch.cat([x[:, -1:], x], 1),
    lambda self, x: F.pad(x, (0, 0, 1, 0)).cumsum(1) / x.shape[1],
    lambda self, x: x - x.mean(1, keepdim=True),
    lambda self, x: x.softmax(1) + torch.where(x > 0, x, x.exp() - 1),
    lambda self, x: x.transpose(1, 2).reshape(x.shape[0], -1, WIDTH),
)


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.table = function, nn.Parameter(torch.randn(32, WIDTH))
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_every_way_gives_pytorchs_values(seed, tmp_path):
    torch.compiler.reset()
    torch.manual_seed(seed)
    drawn = random.Random(seed // 4).sample(BLOCKS, len(BLOCKS))[seed % 4 :: 4]  # so four seeds have all the blocks
    net, example = nn.Sequential(*map(Block, drawn)).eval(), torch.randn(2, 9, WIDTH)
    lib, shapes, records = gt.load(None, "offline"), {"input": (2, LENGTHS, WIDTH)}, tmp_path / "r.h5"
    with warnings.catch_warnings(action="ignore"):
        axes = {"input_names": ["input"], "dynamic_axes": {"input": {1: "length"}}}
        torch.onnx.export(net, (example,), tmp_path / "m.onnx", dynamo=False, opset_version=17, **axes)
    gt.tune(gt.Dense((1, 4), (3, 4)), records, 1, runner="offline")
    gt.export(records, tmp_path / "out", model=net, example_inputs=example, shapes=shapes)
    fast, from_onnx = lib.patch(net, freeze=seed % 2 == 1), lib.model(tmp_path / "m.onnx", shapes)
    in_c = CModel(tmp_path / "out", tmp_path)
    for length in range(LENGTHS.low, LENGTHS.high + 1):
        torch._dynamo.maybe_mark_dynamic(x := torch.randn(2, length, WIDTH), 1)
        for got in (fast(x), from_onnx.run({"input": x.numpy()})[0], in_c.run({"input": x.numpy()})[0]):
            np.testing.assert_allclose(got, net(x).numpy(), rtol=2e-3, atol=2e-4, strict=True)
