"""cuDNN and cuBLAS through PyTorch: every reasonable way to compute a layer, checked and timed like our kernels."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gputune.backend.gpu import Gpu, trial_failures
from gputune.core.analytic import roofline
from gputune.core.target import Target
from gputune.core.trial import Failure, Outcome, TrialError
from gputune.core.workload import Conv2d, Dense, Workload
from gputune.runner import timing, torch_cuda
from gputune.runner.check import compare
from gputune.runner.jobs import Candidate, Contender, Policy, claimed, time_undisturbed
from gputune.runner.timing import Stopwatch, Timing
from gputune.runner.torch_cuda import EQUAL, STOCK, Precision
from gputune.runner.worker import SETUP_SECONDS, allow
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.reference import Array
from gputune.templates.tunable import Case

Implementation = Callable[..., Any]  # takes tensors by buffer name, in PyTorch's logical order of axes

SAMPLES = 21
# Looser than ours: the libraries round between unfused steps, and may use FFTs.
TOLERANCE = (1e-3, 1e-3)
SHORT_TOLERANCE = (1e-2, 2e-2)  # for float16 and TF32
SHORTEST_CALL_SECONDS = 0.2e-6  # well under what an empty kernel takes in a graph


def side_by_side(operator: BuiltInKernel, candidates: Sequence[Candidate], policy: Policy) -> list[Outcome]:
    """A worker's job: the candidates' outcomes, then the vendor's at our precision and with PyTorch's defaults.

    The vendor's messages name the calls that won.
    """
    gpu, workload = claimed().gpu, operator.workload
    precisions = (EQUAL, STOCK.bearing_on(workload, gpu.info.target))
    theirs: dict[Precision, dict[str, Stopwatch]] = {}
    problems: dict[Precision, str] = {}
    with trial_failures(), contextlib.ExitStack() as cleanup:
        cases = claimed().store.host_cases(operator)  # each is needed once, and PyTorch needs the room
        ours = [Contender(operator, candidate, cases, policy) for candidate in candidates]
        allow(SETUP_SECONDS)
        try:
            torch = _import_torch()
            torch_cuda.free_graph_memory(torch)
            cleanup.enter_context(torch_cuda.sharing_stream(gpu, torch))
            for precision in dict.fromkeys(precisions):
                precision.apply(torch)
                theirs[precision], problems[precision] = _watches(gpu, torch, workload, cases[-1], precision, policy)
        except (ImportError, RuntimeError) as error:
            problems = dict.fromkeys(precisions, f"PyTorch cannot run here: {error}")
        watches = [*(one.watch for one in ours), *(watch for found in theirs.values() for watch in found.values())]
        timings, note = time_undisturbed(watches, policy, SAMPLES, None)
        taken = dict(zip(watches, timings, strict=True))
        outcomes = [one.outcome(taken[one.watch], note) for one in ours]
    for precision in precisions:
        times = {label: taken[watch] for label, watch in theirs.get(precision, {}).items()}
        floor = _least_seconds(operator, gpu.info.target, precision, policy.cold)
        outcomes.append(_fastest(times, floor, problems[precision], outcomes[0]))
    return outcomes


def _fastest(times: Mapping[str, Timing], floor: float, problem: str, ours: Outcome) -> Outcome:
    if not times:
        return Outcome(failure=Failure.EXCEPTION, message=problem)
    label, best = min(times.items(), key=lambda pair: pair[1].seconds)
    if best.seconds < floor:
        message = f"{label} seemed to take {best.seconds:.3g} s, which is under the roofline of {floor:.3g} s"
        return Outcome(failure=Failure.EXCEPTION, message=message)
    return Outcome(best.seconds, message=label, spread=best.spread, check=ours.check, gpu=ours.gpu)


def _least_seconds(operator: BuiltInKernel, target: Target, precision: Precision, cold: bool) -> float:
    """Warm buffers need not come from DRAM, and TF32 runs on the tensor cores."""
    flops, traffic = operator.least_work
    dtype = "float16" if precision.conv_tf32 else operator.workload.dtype
    return max(roofline(flops, traffic if cold else 0, dtype, target), SHORTEST_CALL_SECONDS)


def _import_torch() -> Any:
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("this build does not use the GPU; `gputune doctor` names one that does")
    torch.backends.cudnn.benchmark = True
    return torch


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


def _watches(
    gpu: Gpu, torch: Any, workload: Workload, case: Case, precision: Precision, policy: Policy
) -> tuple[dict[str, Stopwatch], str]:
    """A stopwatch for each call and layout that works and is right, and what went wrong with the last that did not."""
    tolerance = SHORT_TOLERANCE if workload.dtype == "float16" or precision.conv_tf32 else TOLERANCE
    checked = gpu.empty(workload.output, workload.dtype)
    watches, problem = {}, ""
    for layout in ("NCHW", "NHWC") if isinstance(workload, Conv2d) else ("",):
        sets = _tensor_sets(gpu, torch, workload, case, layout, policy.cold)
        for label, implementation in implementations(workload, torch):
            outputs: dict[int, Any] = {}  # kept, so that they rotate like ours

            def call(
                index: int, run: Implementation = implementation, kept: dict[int, Any] = outputs, sets: Any = sets
            ) -> None:
                kept[index] = run(**sets[index])

            try:
                call(0)
                result = outputs[0].permute(0, 2, 3, 1) if getattr(workload, "channels_last", False) else outputs[0]
                torch.from_dlpack(checked).copy_(result.reshape(workload.output))
                compare(gpu, checked, case, tolerance)
                calls = [functools.partial(call, index) for index in range(len(sets))]
                watches[f"{label} {layout}".strip()] = Stopwatch(
                    gpu, calls, functools.partial(torch_cuda.capture, torch)
                )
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
        arrays[name] = gpu.put(stored)

    def tensor(array: Any) -> Any:
        shared = torch.from_dlpack(array)
        return shared.permute(0, 3, 1, 2) if layout == "NHWC" and array.ndim == 4 else shared

    # The output counts towards what evicts a set from L2.
    arrays["y"] = gpu.empty(workload.output, workload.dtype)
    return [{name: tensor(copies[name]) for name in case.inputs} for copies in timing.rotation(gpu, arrays, cold)]
