"""cuDNN and cuBLAS through PyTorch: every reasonable way to compute a layer, checked and timed like our kernels."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gputune.runner import timing
from gputune.runner.check import compare
from gputune.runner.gpu import Gpu, trial_failures
from gputune.runner.jobs import Candidate, Contender, Policy, cases_of, claimed_gpu, time_undisturbed
from gputune.runner.timing import Stopwatch
from gputune.runner.worker import SETUP_SECONDS, allow
from gputune.templates.operators import Operator
from gputune.templates.reference import Array
from gputune.templates.tunable import Case
from gputune.trial import Failure, Outcome, TrialError
from gputune.workload import Conv2d, Dense, Workload

Implementation = Callable[..., Any]  # takes tensors by buffer name, in PyTorch's logical order of axes

SAMPLES = 21
# Looser than ours: the libraries round between unfused steps, and may use FFTs.
TOLERANCES = {"float32": (1e-3, 1e-3), "float16": (1e-2, 2e-2)}


def side_by_side(operator: Operator, candidates: Sequence[Candidate], policy: Policy) -> list[Outcome]:
    """A worker's job: the candidates' outcomes, and last the vendor's, whose message names the call that won."""
    with trial_failures():
        ours = [Contender(operator, candidate, policy) for candidate in candidates]
        allow(SETUP_SECONDS)
        theirs, problem = _vendor_watches(claimed_gpu(), operator.workload, cases_of(operator)[-1], policy.cold)
        timings, note = time_undisturbed([*(one.watch for one in ours), *theirs.values()], policy, SAMPLES, None)
        outcomes = [one.outcome(taken, note) for one, taken in zip(ours, timings, strict=False)]
    if not theirs:
        return [*outcomes, Outcome(failure=Failure.EXCEPTION, message=problem)]
    label, best = min(zip(theirs, timings[len(ours) :], strict=True), key=lambda pair: pair[1].seconds)
    return [
        *outcomes,
        Outcome(best.seconds, message=label, spread=best.spread, check="gpu, whole", gpu=outcomes[0].gpu),
    ]


def implementations(workload: Workload, torch: Any) -> Iterator[tuple[str, Implementation]]:
    functional = torch.nn.functional
    activate = {
        None: lambda y: y,
        "relu": torch.relu_,
        "relu6": functools.partial(functional.relu6, inplace=True),
        "gelu": functional.gelu,
        "silu": functools.partial(functional.silu, inplace=True),
    }[workload.activation]

    def finish(y: Any, residual: Any) -> Any:
        return activate(y if residual is None else y.add_(residual))

    if isinstance(workload, Dense):

        def rows(tensor: Any) -> Any:
            return tensor.view(-1, tensor.shape[-1])

        yield "linear", lambda x, w, bias=None, residual=None: finish(functional.linear(x, w, bias), residual)
        if workload.bias and not workload.residual and workload.activation == "relu":
            yield "fused addmm and relu", lambda x, w, bias: torch._addmm_activation(bias, rows(x), w.t())
        if workload.residual and not workload.bias:
            yield "addmm", lambda x, w, residual: activate(torch.addmm(rows(residual), rows(x), w.t()))
    elif isinstance(workload, Conv2d):
        top, left, bottom, right = workload.padding
        even = (top, left) == (bottom, right)
        settings = (workload.stride, (top, left) if even else (0, 0), workload.dilation, workload.groups)

        def padded(x: Any) -> Any:
            return x if even else functional.pad(x, (left, right, top, bottom))

        def fused(x: Any, w: Any, bias: Any = None, residual: Any = None) -> Any:
            if residual is None:
                return torch.cudnn_convolution_relu(padded(x), w, bias, *settings)
            return torch.cudnn_convolution_add_relu(padded(x), w, residual, 1.0, bias, *settings)

        yield (
            "conv2d",
            lambda x, w, bias=None, residual=None: finish(functional.conv2d(padded(x), w, bias, *settings), residual),
        )
        if workload.activation == "relu":
            yield "fused cudnn_convolution", fused
    else:
        yield "add", lambda x, w: activate(x + w)


def _vendor_watches(gpu: Gpu, workload: Workload, case: Case, cold: bool) -> tuple[dict[str, Stopwatch], str]:
    """A stopwatch for each call and layout that works and is right, and what went wrong with the last that did not."""
    try:
        import torch
    except ImportError:
        return {}, "PyTorch is not installed"
    if not torch.cuda.is_available():
        return {}, "this PyTorch build cannot use the GPU"
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.cuda.set_device(gpu.info.index)
    torch.cuda.set_stream(torch.cuda.ExternalStream(gpu.stream.ptr))

    def capture(work: Callable[[], object]) -> Callable[[], object]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        replay: Callable[[], object] = graph.replay
        return replay

    watches, problem = {}, ""
    for layout in ("NCHW", "NHWC") if isinstance(workload, Conv2d) else ("",):
        sets = _tensor_sets(gpu, torch, workload, case, layout, cold)
        for label, implementation in implementations(workload, torch):
            outputs: dict[int, Any] = {}  # kept, so that they rotate like ours

            def call(
                index: int, run: Implementation = implementation, kept: dict[int, Any] = outputs, sets: Any = sets
            ) -> None:
                kept[index] = run(**sets[index])

            try:
                call(0)
                result = outputs[0].permute(0, 2, 3, 1) if getattr(workload, "channels_last", False) else outputs[0]
                compare(result.contiguous().cpu().numpy(), case, TOLERANCES[workload.dtype])
                calls = [functools.partial(call, index) for index in range(len(sets))]
                watches[f"{label} {layout}".strip()] = Stopwatch(gpu, calls, capture)
            except (RuntimeError, TrialError) as error:
                problem = f"{label}: {error}"
    return watches, problem


def _tensor_sets(
    gpu: Gpu, torch: Any, workload: Workload, case: Case, layout: str, cold: bool
) -> list[Mapping[str, Any]]:
    """The inputs in the layout that the vendor is to use. Converting them is not timed."""
    arrays = {}
    for name, values in case.inputs.items():
        stored: Array = values
        if layout and values.ndim == 4:
            if getattr(workload, "channels_last", False):
                stored = values.transpose((3, 2, 0, 1) if name == "w" else (0, 3, 1, 2))
            stored = stored.transpose(0, 2, 3, 1) if layout == "NHWC" else stored
        arrays[name] = gpu.empty(stored.shape, workload.dtype)
        gpu.upload(arrays[name], np.asarray(stored, order="C"))

    def tensor(array: Any) -> Any:
        shared = torch.from_dlpack(array)
        return shared.permute(0, 3, 1, 2) if layout == "NHWC" and array.ndim == 4 else shared

    # The output counts towards what evicts a set from L2.
    arrays["y"] = gpu.empty(workload.output, workload.dtype)
    return [{name: tensor(copies[name]) for name in case.inputs} for copies in timing.rotation(gpu, arrays, cold)]
