"""Tells whether PyTorch tensors still hold the values that something was derived from."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

SAMPLES = 251  # of a larger tensor


def stamp(tensor: Any) -> tuple[int, int] | None:
    """It changes with each write that PyTorch counts. A tensor from inference mode keeps no count."""
    return None if tensor is None or tensor.is_inference() else (tensor.data_ptr(), tensor._version)


class Watch:
    """PyTorch counts no write through `.data`, by a fused optimizer or to running statistics. Samples show those."""

    def __init__(self, tensors: Sequence[Any], on_death: Callable[[Any], object]) -> None:
        self.stamps = list(map(stamp, tensors))
        self._tensors = [weakref.ref(tensor, on_death) for tensor in tensors]
        # These also keep the storages, so that no other tensor can get their addresses.
        self._places: dict[Any, list[Any]] = {}
        for tensor in tensors:
            if tensor.numel() and not tensor.is_meta:
                self._places.setdefault((tensor.device, tensor.dtype), []).append(_spread(tensor.detach()))
        self._samples = self._sample()

    def has_lost_its_tensors(self) -> bool:
        return [stamp(reference()) for reference in self._tensors] != self.stamps

    def holds(self, stamps: Sequence[Any]) -> bool:
        """It waits for the GPU, except while a CUDA graph is being captured."""
        if stamps != self.stamps:
            return False
        if any(device.type == "cuda" for device, _ in self._places) and torch.cuda.is_current_stream_capturing():
            return True
        return all(map(torch.equal, self._sample(), self._samples))

    def _sample(self) -> list[Any]:
        """As bytes, since a NaN differs from itself."""
        return [torch.cat(places).view(torch.uint8) for places in self._places.values()]


def _spread(tensor: Any) -> Any:
    """A view of evenly spaced elements. An odd step keeps them from lining up in one column."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    step = span // SAMPLES | 1
    return tensor.as_strided((-(-span // step),), (step,))
