"""Small networks of the kinds that people export, with random weights, for exported_models.py."""

from typing import Any

import torch
from torch import nn


class Detector(nn.Module):
    """As the YOLOs are: a box and scores for each pixel of two scales, then the best of them, without overlaps."""

    def __init__(self, width: int = 16, classes: int = 5) -> None:
        super().__init__()

        def halving(channels: int) -> nn.Module:
            return nn.Sequential(nn.Conv2d(channels, width, 3, 2, 1), nn.BatchNorm2d(width), nn.SiLU())

        self.fine, self.coarse = nn.Sequential(halving(3), halving(width)), halving(width)
        self.heads = nn.ModuleList(nn.Conv2d(channels, 4 + classes, 1) for channels in (2 * width, width))

    def forward(self, image: Any) -> Any:
        from torchvision.ops import nms

        coarse = self.coarse(fine := self.fine(image))
        fine, rows = torch.cat([fine, nn.functional.interpolate(coarse, scale_factor=2.0)], 1), []
        for head, features, stride in zip(self.heads, (fine, coarse), (4, 8), strict=True):
            places = torch.meshgrid(*(torch.arange(size) for size in features.shape[2:]), indexing="ij")
            centres, found = torch.stack(places[::-1], -1).reshape(-1, 2) + 0.5, head(features)[0].flatten(1).T
            reach = found[:, :4].exp()
            boxes = torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], 1) * stride
            rows.append(torch.cat([boxes, found[:, 4:].sigmoid()], 1))
        candidates = torch.cat(rows)
        scores, labels = candidates[:, 4:].max(1)
        scores, best = scores.topk(6)
        kept = nms(boxes := candidates[best, :4], scores, 0.3)
        return boxes[kept], scores[kept], labels[best][kept]


class First(nn.Module):
    """The first result of a module."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Any) -> Any:
        result = self.module(*inputs)
        return result["out"] if "out" in result else result[0]


def segmenter() -> nn.Module:
    """LR-ASPP, on three of MobileNetV3's blocks."""
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.mobilenetv3 import InvertedResidualConfig, MobileNetV3
    from torchvision.models.segmentation import LRASPP

    blocks = [(16, 3, 16, 16, False, "RE", 1), (16, 3, 32, 24, False, "RE", 2), (24, 5, 48, 8, True, "HS", 2)]
    features = MobileNetV3([InvertedResidualConfig(*block, 1, 1.0) for block in blocks], 8).features
    for part in features.modules():
        if isinstance(part, nn.Conv2d):
            nn.init.kaiming_normal_(part.weight)
    return First(LRASPP(IntermediateLayerGetter(features, {"2": "low", "4": "high"}), 24, 48, 5, 16))


def diffusion_unet() -> nn.Module:
    from diffusers import UNet2DConditionModel

    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    sizes = {"block_out_channels": (32, 32), "cross_attention_dim": 16, "attention_head_dim": 2, "norm_num_groups": 8}
    return First(UNet2DConditionModel(8, layers_per_block=1, **blocks, **sizes))


def wav2vec2() -> nn.Module:
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    convolutions = {"conv_dim": (16, 16, 16), "conv_kernel": (10, 3, 2), "conv_stride": (5, 2, 2)}
    positions = {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    return First(Wav2Vec2ForCTC(Wav2Vec2Config(**convolutions, **positions, **sizes, initializer_range=0.1)))


def swin() -> nn.Module:
    from transformers import SwinConfig, SwinForImageClassification

    sizes = {"image_size": 32, "embed_dim": 16, "depths": (2, 1), "num_heads": (2, 2), "window_size": 4}
    sizes |= {"attn_implementation": "eager"}  # the newer exporter fails on its call of scaled_dot_product_attention
    return First(SwinForImageClassification(SwinConfig(**sizes, num_labels=10, initializer_range=0.1)))
