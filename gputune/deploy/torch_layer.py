"""One fused layer as a PyTorch module that calls its kernel."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import torch

from gputune.backend.tensors import as_tensor
from gputune.core.workload import Array, Workload
from gputune.deploy.call import BoundKernel, Program
from gputune.graph.fusion import Layer
from gputune.graph.ir import Graph


class WeightBinder:
    """Lets all traces share one copy of each folded weight, and of each repack."""

    def __init__(self, program_of: Callable[[Workload], Program]) -> None:
        self._program_of = program_of
        self._tensors: dict[Hashable, Any] = {}
        self._kernels: dict[Hashable, BoundKernel] = {}

    def bind(self, workload: Workload, fixed: dict[str, Array], device: Any) -> BoundKernel:
        keys = {
            name: (array.shape, array.dtype, hashlib.sha256(array.reshape(-1).view("uint8").data).digest())
            for name, array in fixed.items()
        }
        for name, key in keys.items():
            if key not in self._tensors:
                self._tensors[key] = as_tensor(torch, fixed[name]).to(device)
        whole = (workload, *keys.items())
        if whole not in self._kernels:
            self._kernels[whole] = BoundKernel(
                self._program_of(workload), {name: self._tensors[keys[name]] for name in keys}
            )
        return self._kernels[whole]


class KernelCall(torch.nn.Module):  # type: ignore[misc]
    """One layer. Its result has the strides that PyTorch's own would have, which later views rely on."""

    def __init__(self, binder: WeightBinder, graph: Graph, layer: Layer, result: Any) -> None:
        super().__init__()
        fixed = layer.parameters(graph)
        self.sources = layer.operands(fixed)
        self._kernel = binder.bind(layer.workload(graph), fixed, result.device)
        self._orders = [layer.axis_order(key) for key in self.sources]
        self._channels_last = layer.channels_last
        self._strides = result.stride()

    def forward(self, *tensors: Any) -> Any:
        y = self._kernel(*(x.permute(order) if order else x for x, order in zip(tensors, self._orders, strict=True)))
        if self._channels_last:
            y = y.permute(0, 3, 1, 2)
        if y.stride() == self._strides:
            return y
        if all(size == 1 or a == b for size, a, b in zip(y.shape, y.stride(), self._strides, strict=True)):
            return y.as_strided(y.shape, self._strides)
        return torch.empty_strided(y.shape, self._strides, dtype=y.dtype, device=y.device).copy_(y)
