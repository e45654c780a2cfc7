"""PyTorch modules for tests and benchmarks."""

import torch
from torch import nn


def conv_norm(channels, filters, window, stride=1):
    norm = nn.BatchNorm2d(filters)
    for tensor, low, high in (
        (norm.weight, 0.5, 1.5),
        (norm.bias, -0.5, 0.5),
        (norm.running_mean, -0.5, 0.5),
        (norm.running_var, 0.5, 1.5),
    ):
        nn.init.uniform_(tensor, low, high)
    return nn.Sequential(nn.Conv2d(channels, filters, window, stride, window // 2, bias=False), norm)


class Bottleneck(nn.Module):
    def __init__(self, channels, width, stride):
        super().__init__()
        layers = [conv_norm(channels, width, 1), conv_norm(width, width, 3, stride), conv_norm(width, 4 * width, 1)]
        self.main = nn.Sequential(layers[0], nn.ReLU(inplace=True), layers[1], nn.ReLU(inplace=True), layers[2])
        self.shortcut = conv_norm(channels, 4 * width, 1, stride) if channels != 4 * width else nn.Identity()

    def forward(self, x):
        y = self.main(x)
        y += self.shortcut(x)
        return y.relu_()


def resnet(repeats=(3, 4, 6, 3), width=64, classes=1000):
    """By default, ResNet-50."""
    torch.manual_seed(0)
    layers, channels = [conv_norm(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for stage, count in enumerate(repeats):
        for block in range(count):
            layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
            channels = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(channels, classes))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class WidenedRmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        wide = x.to(torch.float32)
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class LlamaBlock(nn.Module):
    """For inputs of 2 × 5 × 16, with 4 heads and 2 key heads."""

    def __init__(self, activation):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(16, width, bias=False) for width in (16, 8, 8, 16))
        self.gate, self.up, self.down = (nn.Linear(*sizes, bias=False) for sizes in ((16, 24), (16, 24), (24, 16)))
        self.first, self.second = WidenedRmsNorm(16), WidenedRmsNorm(16)
        self.activation = nn.SiLU() if activation == "silu" else nn.GELU("tanh")
        angles = torch.rand(5, 2).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x):
        normed = self.first(x)
        q, k, v = (project(normed).view(2, 5, -1, 4).transpose(1, 2) for project in (self.q, self.k, self.v))
        q, k = (t * self.cos + torch.cat([-t[..., 2:], t[..., :2]], -1) * self.sin for t in (q, k))
        k, v = (t[:, :, None].expand(2, 2, 2, 5, 4).reshape(2, 4, 5, 4) for t in (k, v))
        mask = torch.arange(5)[:, None] >= torch.arange(5)
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(2, 5, 16))
        normed = self.second(x)
        return x + self.down(self.activation(self.gate(normed)) * self.up(normed))


class Gpt2Block(nn.Module):
    """For inputs of 2 × 5 × 16. One projection is split, and the layers take flattened rows."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out, self.wide = nn.LayerNorm(16), *(nn.Linear(16, n) for n in (48, 16, 24))

    def forward(self, x):
        def project(layer, x):
            return layer(x.reshape(-1, 16)).view(2, 5, -1)

        q, k, v = (t.view(2, 5, 2, 8).transpose(1, 2) for t in project(self.qkv, self.norm(x)).split(16, 2))
        causal = torch.ones(5, 5, dtype=torch.bool).tril()
        scores = torch.where(causal, q @ k.transpose(-1, -2) / 8**0.5, torch.finfo(x.dtype).min)
        x = project(self.wide, x + project(self.out, (scores.softmax(-1) @ v).transpose(1, 2)))
        return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


class UNet(nn.Module):
    def __init__(self, widths, classes=2):
        super().__init__()

        def block(channels, filters):
            return nn.Sequential(conv_norm(channels, filters, 3), nn.ReLU(), conv_norm(filters, filters, 3), nn.ReLU())

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(widths[at + 1], width, 2, 2) for at, width in enumerate(widths[:-1]))
        self.join = nn.ModuleList(block(2 * width, width) for width in widths[:-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for at in reversed(range(len(skips))):
            x = self.join[at](torch.cat([skips[at], self.up[at](x)], 1))
        return self.head(x)


# These move no data.
FREE = ("view", "reshape", "permute", "transpose", "t", "squeeze", "unsqueeze", "expand", "slice", "select", "narrow")
FREE += ("as_strided", "alias", "detach", "split", "split_with_sizes", "_unsafe_view", "unbind", "lift_fresh")
FREE += ("empty", "empty_strided", "to", "resolve_conj", "resolve_neg")


def pytorchs_operators(events):
    """Among a profile's events, the names of the outermost ones that compute or copy."""
    outermost = (each for each in events if "aten::" in each.name and "::" not in getattr(each.cpu_parent, "name", ""))
    return [
        each.name[6:] for each in outermost if each.name[6:] not in FREE or "aten::_to_copy" in str(each.cpu_children)
    ]


def left_to_pytorch(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return pytorchs_operators(profile.events())
