"""Each translation of an ATen operator gives PyTorch's values, at fixed sizes and at symbolic ones."""

import pytest

import gputune as gt

torch = pytest.importorskip("torch")
from torch_models import Function, left_to_pytorch  # noqa: E402

F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")

# Of x, [n, 4, 6] floats, and i, [n, 4] whole numbers from 0 to 3.
GROUPS = {
    "functions": lambda x, i: [
        *(f(x) for f in (torch.abs, torch.atan, torch.ceil, torch.cos, torch.erf, torch.exp, torch.expm1, torch.floor)),
        *(f(x) for f in (torch.neg, torch.sigmoid, torch.sin, torch.tanh, torch.round, torch.sign, torch.square)),
        *(f(x.abs() + 1) for f in (torch.log, torch.log1p, torch.reciprocal, torch.rsqrt, torch.sqrt)),
        *(f(x) for f in (F.mish, F.hardswish, F.hardsigmoid, F.leaky_relu, F.gelu, F.silu, F.relu6, F.hardtanh)),
        *(f(x) for f in (F.elu, F.selu, F.softplus, F.glu, F.logsigmoid, F.normalize)),
        *(i.sqrt(), x.clamp(min=0.2), x.clamp(x[:1], x[1:2]), F.prelu(x, x[0, :, 0]), x.log().nan_to_num()),
    ],
    "arithmetic": lambda x, i: [
        *(x + 2, 2 - x, torch.sub(x, x[0], alpha=3), x * i[..., None], x / 3, i / 2, x**2, 2**x, i**2, x.half() * 1e-9),
        *((i - 2) // 2, (i - 2) % 3, torch.fmod(i - 2, 2), torch.div(i - 3, 2, rounding_mode="trunc"), x % 0.7),
        *(x.maximum(x[0]), torch.min(x, x[0]), x * len(x) + len(x), x.byte().long() * 0, torch.addcmul(x, x, x)),
        *(i == 2, i != 1.5, x < 0.1, i <= i[0], i > 1, x >= i[..., None], (i > 1) & (i < 3), ~(i > 1) | (i == 3)),
        *((i > 0) + (i > 2), (i > 0) * (i < 2), torch.logical_xor(i, x[..., 0] > 0), x.log().isnan(), (1 / i).isinf()),
        *(torch.where(x > 0, x, 2), x.masked_fill(x > 1, -3), torch.where(x > 0, i[..., None], x)),
    ],
    "moves": lambda x, i: [
        *(x.permute(2, 0, 1), x.mT, x[0].t(), x[1:, ::2, -3:], x[-1], x[:, -1], x.flip(0, 2), x.narrow(2, -2, 2)),
        *(*x.split(4, 2), *x.unbind(1), x[:, :1].expand(-1, 3, -1), x.repeat(2, 1, 1, 2), torch.cat([x[..., 0], i])),
        *(torch.stack([x, -x], 1), x.roll(2, 2), x.tril(1), x.triu(), x.repeat_interleave(2, 1)),
        *(F.pad(x, (1, 2, 0, -1), value=3), F.pad(x, (2, 1), "reflect"), F.pad(x, (0, 2), "replicate")),
        *(F.pad(x, (1, 1), "circular"), F.pixel_shuffle(x[..., None], 2), overwritten(x)),
    ],
    "look-ups": lambda x, i: [
        *(F.embedding(i, x[0]), x.gather(1, i[..., None]), x.index_select(2, i[0]), x[:, i[0] - 4]),
        *(x[:, i[0], i[1]], x[i[0] % 2, :, i[1]], x[..., None][i[0] % 2, :, i[1]], x[torch.arange(len(x)), i[:, 0]]),
        *(torch.arange(1, len(x), 2), torch.arange(0.5, len(x)), torch.full_like(x, 3), x.new_ones(len(x), 2)),
        *(F.interpolate(x[None], scale_factor=1.5), F.interpolate(x[None], (5, 7), mode="bilinear")),
    ],
    "reductions": lambda x, i: [
        *(x.sum(), x.sum((0, 2), True), (i > 1).sum(1), x.mean(0), x.prod(1), x.amax(2), x.amin(), x.logsumexp(0)),
        *((i > 2).any(1), i.all(0), *x.max(1), *x.min(0, True), x.max(), x.argmax(), x.argmin(2), i.cumsum(0)),
        *(
            *torch.var_mean(x, 0),
            x.std(2, correction=0),
            x.softmax(0),
            x.log_softmax(1),
            x.norm(dim=1),
            F.layer_norm(x, (4, 6)),
        ),
        *(F.group_norm(x, 2, x[0, :, 0], x[1, :, 1]), F.instance_norm(x), F.batch_norm(x, x[0, :, 0], x[0, :, 1] ** 2)),
    ],
    "windows and products": lambda x, i: [
        *(F.max_pool1d(x, 2), F.avg_pool1d(x, 3, 2, 1, count_include_pad=False), F.adaptive_avg_pool1d(x, 1)),
        *(F.adaptive_max_pool2d(x[:, None], (2, 3)), F.avg_pool2d(x[None], 3, 2, 1, True)),
        *(torch.einsum("nij,nkj->nik", x, x), torch.addmm(x[0, :, 0], x[1], x[0].T), torch.outer(x[0, 0], x[1, 0])),
    ],
}


def overwritten(x):
    y = x.clone()
    y[:, 1:3] = 2 * x[:, :2]
    y[..., -1] = 7
    return y


@pytest.mark.long
@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("group", GROUPS)
@torch.no_grad()
def test_operators(group, dynamic):
    torch.compiler.reset()
    torch.manual_seed(0)
    module = Function(lambda x, i: torch.cat([each.flatten().float() for each in GROUPS[group](x, i)]))
    compiled = torch.compile(module, backend=gt.load(None, "offline").backend, fullgraph=True)
    for count in (5, 3, 9) if dynamic else (5,):
        inputs = torch.randn(count, 4, 6), torch.randint(4, (count, 4))
        for each in inputs if dynamic else ():
            torch._dynamo.maybe_mark_dynamic(each, 0)
        torch.testing.assert_close(compiled(*inputs), module(*inputs), rtol=1e-4, atol=1e-5)
    assert left_to_pytorch(lambda: compiled(*inputs)) == []
