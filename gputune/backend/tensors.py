"""Tensors and arrays that share memory. bfloat16 crosses as int16, as PyTorch does not know NumPy's."""

from typing import Any

from gputune.core.dtype import BFLOAT16
from gputune.core.kernel import DeviceArray
from gputune.core.workload import Array


def as_tensor(torch: Any, array: DeviceArray) -> Any:
    """Of a NumPy or CuPy array."""
    if array.dtype == BFLOAT16.name:
        return torch.from_dlpack(array.view("int16")).view(torch.bfloat16)
    return torch.from_dlpack(array)


def as_numpy(torch: Any, tensor: Any) -> Array:
    """Of a tensor on the CPU."""
    tensor = tensor.detach()
    array: Array = (
        tensor.view(torch.int16).numpy().view(BFLOAT16.name) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    )
    return array
