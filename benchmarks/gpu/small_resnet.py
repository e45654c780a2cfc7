"""A ResNet of two narrow blocks on small images, which the stand-in can run. As a file of tasks, it has its layers."""

import torch
from torch_models import resnet

import gputune as gt

module, x = resnet((1, 1), width=8, classes=10).eval(), torch.randn(1, 3, 32, 32)
tasks = gt.load_tasks(module, example_inputs=x)
