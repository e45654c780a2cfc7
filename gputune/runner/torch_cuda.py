"""PyTorch on the GPU: the settings that lower its precision, and timing its calls on a stream of ours."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gputune.backend.gpu import Gpu
from gputune.core.dtype import BFLOAT16, FLOAT16, FLOAT32, TF32
from gputune.core.target import Target
from gputune.core.workload import Workload


class Precision(NamedTuple):
    """What PyTorch allows cuDNN and cuBLAS."""

    conv_tf32: bool = False
    matmul_tf32: bool = False
    half_reductions: bool = False
    half_sums: bool = False
    bfloat_reductions: bool = False

    @classmethod
    def current(cls, torch: Any) -> "Precision":
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        # From PyTorch 2.9, allow_tf32 cannot be read once its successor has been set.
        conv_tf32, matmul_tf32 = (
            (cudnn.conv.fp32_precision == "tf32", matmul.fp32_precision == "tf32")
            if hasattr(cudnn, "conv")
            else (cudnn.allow_tf32, matmul.allow_tf32)
        )
        half_sums = getattr(matmul, "allow_fp16_accumulation", False)
        half, bfloat = matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction
        return cls(conv_tf32, matmul_tf32, half, half_sums, bfloat)

    @classmethod
    def equal_to(cls, workload: Workload, target: Target) -> "Precision":
        """That of our kernels: float32 sums, and TF32 only where the workload has it."""
        tf32 = workload.operand_type is TF32
        return cls(conv_tf32=tf32, matmul_tf32=tf32).bearing_on(workload, target)

    def apply(self, torch: Any) -> None:
        """For `equal_to` and STOCK, in a process of our own."""
        torch.backends.cudnn.allow_tf32 = self.conv_tf32
        torch.backends.cuda.matmul.allow_tf32 = self.matmul_tf32
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = self.half_reductions
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = self.bfloat_reductions

    def bearing_on(self, workload: Workload, target: Target) -> "Precision":
        """Without the settings that make no difference to this workload on this GPU."""
        half, bfloat = workload.element is FLOAT16, workload.element is BFLOAT16
        tf32 = workload.element is FLOAT32 and TF32.on_tensor_cores(target.capability)
        conv, dense = workload.vendor_library == "cudnn", workload.vendor_library == "cublas"
        matters = (conv and tf32, dense and tf32, dense and half, dense and half, dense and bfloat)
        return Precision(*(allowed and relevant for allowed, relevant in zip(self, matters, strict=True)))


STOCK = Precision(conv_tf32=True, half_reductions=True, bfloat_reductions=True)  # PyTorch's defaults


def tf32_ops(torch: Any, capability: int) -> dict[str, str]:
    """The graph's operators whose float32 operands PyTorch would now round to TF32, as Graph.precisions has them."""
    # With that variable, cuDNN and cuBLAS overrule PyTorch.
    if not TF32.on_tensor_cores(capability) or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return {}
    now = Precision.current(torch)
    # Without cuDNN, a convolution is a product in cuBLAS.
    allowed = {"Conv2d": now.conv_tf32 if torch.backends.cudnn.enabled else now.matmul_tf32}
    allowed |= dict.fromkeys(("Dense", "MatMul"), now.matmul_tf32)
    return {op: TF32.name for op in allowed if allowed[op]}


@contextlib.contextmanager
def sharing_stream(gpu: Gpu, torch: Any) -> Iterator[None]:
    """Sends PyTorch's work to CuPy's current stream, where a stopwatch's events are."""
    with torch.cuda.stream(torch.cuda.ExternalStream(gpu.stream.ptr, gpu.torch_device(torch))):
        yield


def capture(torch: Any, work: Callable[[], object]) -> Callable[[], object]:
    """On the current stream. torch.cuda.graph changes to another, and stays there if the capture fails."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        work()
    finally:
        graph.capture_end()
    replay: Callable[[], object] = graph.replay
    return replay


def free_graph_memory(torch: Any) -> None:
    """PyTorch keeps a dead graph's pool until it is asked to empty its cache."""
    with contextlib.suppress(RuntimeError):  # some versions refuse after a failed capture
        torch.cuda.empty_cache()
