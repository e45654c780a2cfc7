"""Times a patched layer against the PyTorch operators that it would replace."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gputune.backend.gpu import Gpu
from gputune.core.wording import duration
from gputune.runner import timing, torch_cuda

_one_at_a_time = threading.Lock()


def pytorch_call(module: Any, sources: Sequence[Any], result: Any) -> Any:
    """The part of a traced module that computes the node `result` from the nodes `sources`."""
    graph = torch.fx.Graph()
    copies = {source: graph.placeholder(f"input{index}") for index, source in enumerate(sources)}

    def copy(node: Any) -> Any:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    graph.output(copy(result))
    return torch.fx.GraphModule(module, graph)


def sample_like(value: Any) -> Any:
    """Random numbers in a traced value's shape and strides. The caller's random generator is left alone."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    numbers = torch.randn(span, generator=torch.Generator(), device="cpu").to(value.dtype)
    return numbers.to(value.device).as_strided(value.shape, value.stride())


def duel(gpu: Gpu, ours: Callable[..., Any], theirs: Callable[..., Any], inputs: Sequence[Any]) -> str | None:
    """Why PyTorch's call should stay, or None. Both are timed as GPU work, under the caller's settings."""
    torch.cuda.current_stream().synchronize()
    with _one_at_a_time, torch.no_grad(), gpu.on_stream(gpu.own_stream), torch_cuda.sharing_stream(gpu, torch):
        # The first calls choose algorithms and allocate scratch, which no capture allows.
        ours(*inputs)
        try:
            theirs(*inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return None  # as where this PyTorch has no code for the GPU
        finally:
            gpu.synchronize()
        capture = functools.partial(torch_cuda.capture, torch)
        watches = [timing.Stopwatch(gpu, [functools.partial(call, *inputs)], capture) for call in (ours, theirs)]
        our_time, their_time = (taken.seconds for taken in timing.time_together(watches, timing.WARM_UP_SECONDS))
    if their_time <= our_time:
        return f"PyTorch's own call is faster: {duration(their_time)} against {duration(our_time)}"
    return None
