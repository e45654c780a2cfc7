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
