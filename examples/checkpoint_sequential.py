"""Applies a checkpoint plan to a torch.nn.Sequential on the CPU: the same gradients, with fewer bytes saved at once."""

import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

import gputune as gt


class Saved:
    """A tensor that is kept for the backward pass."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor


class Meter:
    """Watches what autograd saves, and the checkpoints. Shared storage counts once, and parameters not at all."""

    def __init__(self, model: Any) -> None:
        self.peak = 0
        self._live: weakref.WeakSet[Saved] = weakref.WeakSet()
        self._parameters = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
        self.watching = torch.autograd.graph.saved_tensors_hooks(self.keep, lambda saved: saved.tensor)

    def keep(self, tensor: Any) -> Saved:
        self._live.add(saved := Saved(tensor.detach()))
        storages = {item.tensor.untyped_storage().data_ptr(): item.tensor.untyped_storage() for item in self._live}
        self.peak = max(
            self.peak, sum(storage.nbytes() for at, storage in storages.items() if at not in self._parameters)
        )
        return saved


def measure_stages(model: Any, x: Any) -> Iterable[gt.Stage]:
    for module in model:
        x, meter, start = x.detach().requires_grad_(), Meter(model), time.perf_counter()
        with meter.watching:
            held = [meter.keep(x), meter.keep(y := module(x))]
        middle = time.perf_counter()
        torch.autograd.grad(y.sum(), [x, *module.parameters()])
        yield gt.Stage(middle - start, time.perf_counter() - middle, y.nbytes, meter.peak - held[0].tensor.nbytes)
        x = y


def run_plan(model: Any, x: Any, steps: Sequence[tuple[str, int]], meter: Meter) -> None:
    """One forward and backward pass. Stages may run twice, so they must not draw random numbers or keep statistics."""
    inputs, graphs, gradient = {0: meter.keep(x)}, {}, None
    for action, index in steps:
        if action == "backward":
            source, result = graphs.pop(index)
            (result.square().mean() if gradient is None else result).backward(gradient)
            gradient = source.grad
            inputs.pop(index + 1, None)
            continue
        source = (inputs.pop(index) if action == "forward_drop" else inputs[index]).tensor.detach()
        with torch.set_grad_enabled(action == "forward_all"):
            result = model[index](source.requires_grad_())
        inputs[index + 1] = meter.keep(result)
        if action == "forward_all":
            graphs[index] = (source, result)


def main() -> None:
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)) for _ in range(12)))
    x = torch.randn(512, 128)

    plain = Meter(model)
    with plain.watching:
        model(x).square().mean().backward()
    expected = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()

    plan = gt.plan_checkpoints(measure_stages(model, x), input_bytes=x.nbytes, budget_bytes=plain.peak // 3)
    planned = Meter(model)
    with planned.watching:
        run_plan(model, x, plan.steps, planned)

    same = all(torch.equal(parameter.grad, grad) for parameter, grad in zip(model.parameters(), expected, strict=True))
    print(f"same gradients: {same}")
    print(
        f"peak of saved tensors: {plain.peak} bytes without the plan, {planned.peak} with it, {plan.peak_bytes} planned"
    )


if __name__ == "__main__":
    main()
