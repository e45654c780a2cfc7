"""A ResNet of two narrow blocks on small images, which the stand-in can run. As a file of tasks, it has its layers."""

import sys
from pathlib import Path

import torch

import gputune as gt

sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))
from torch_models import resnet

module, x = resnet((1, 1), width=8, classes=10).eval(), torch.randn(1, 3, 32, 32)
tasks = gt.load_tasks(module, example_inputs=x)
