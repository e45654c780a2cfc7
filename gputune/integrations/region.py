"""Some steps of a PyTorch graph as one Plan, which one call runs on tensors."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from gputune.core.symbols import formula
from gputune.core.workload import Array
from gputune.frontend.torch.lowering import Traced
from gputune.frontend.torch.sizes import Sizes
from gputune.graph.schedule import Step, reads, writes
from gputune.library.choice import GuardedChooser
from gputune.library.loader import KernelLoader
from gputune.plan.plan import ALIGNED_BYTES, values_of
from gputune.plan.planner import Planner
from gputune.plan.routing import Router
from gputune.runtime.execution import KEPT_SIZES, Execution, Weights


class Region:
    """Its results have the strides of PyTorch's, which later views rely on."""

    def __init__(self, traced: Traced, steps: Sequence[Step]) -> None:
        self.__name__ = "gputune_region"
        graph, made = traced.graph, {name for step in steps for name in writes(step)}
        names = dict.fromkeys(name for step in steps for name in reads(graph, step) if name not in made)
        self.inputs = [name for name in names if name in graph.inputs or not graph.is_constant(name)]
        self.outputs: list[str] = []
        self.caches = {node.outputs[0]: node.inputs[0] for node in graph.cache_writes if node.outputs[0] in made}
        self._written = set(map(self.inputs.index, self.caches.values()))
        self.steps = steps

    def route(self, traced: Traced, chooser: GuardedChooser, copies: Weights) -> Router:
        graph, arrays = traced.graph, chooser.loader.arrays.of("x", torch.empty(0))

        def keep(key: Callable[[], Hashable], numbers: Callable[[], Array]) -> Any:
            if (found := copies.get(own := key())) is None:
                found = copies[own] = arrays.put(np.asarray(numbers(), order="C"))
            return found

        tensors = {
            name: traced.owners[name].meta["val"] for name in self.inputs + self.outputs if name in traced.owners
        }
        orders = {name: traced.order(tensor) for name, tensor in tensors.items() if name not in self.caches.values()}
        inputs, outputs = ([(name, orders.get(name)) for name in names] for names in (self.inputs, self.outputs))
        self._orders = [(at, order) for at, (_, order) in enumerate(inputs) if order]
        self._layouts = []
        for name in self.outputs:
            shape = graph.shape(name)
            packed = [math.prod(shape[at + 1 :]) for at in range(len(shape))]
            strides = map(traced.number, tensors[name].stride()) if name in tensors else packed
            dtype = getattr(torch, str(graph.values[name].dtype))
            self._layouts.append((tuple(map(formula, shape)), tuple(map(formula, strides)), dtype))
        return Router(graph, self.steps, chooser.kernels(graph, self.steps), inputs, outputs, keep)

    def load(self, router: Router, chooser: GuardedChooser, copies: Weights) -> None:
        loader: KernelLoader = chooser.loader
        shapes = {name: tuple(map(formula, x.shape)) for name, x in zip(self.inputs, router.inputs, strict=True)}
        planner = Planner([("", *ends) for ends in router.bounds], shapes, self.outputs)
        planner.add(router)
        self._arrays: Any = loader.arrays.of("x", torch.empty(0))
        self.execution = Execution(planner.plan(), chooser.launchers, loader, self._arrays, copies)
        self._at = functools.lru_cache(KEPT_SIZES)(functools.partial(_evaluated, self._layouts))
        self.steps = ()  # they hold the weights

    def __call__(self, sizes: Sizes, *tensors: Any) -> list[Any]:
        inputs, device = list(tensors), self._arrays.device
        for at, order in self._orders:
            inputs[at] = inputs[at].permute(order)
        addresses = [x.data_ptr() if x.is_contiguous() else 1 for x in inputs]
        for at in (copied := [at for at, address in enumerate(addresses) if address % ALIGNED_BYTES]):
            inputs[at] = inputs[at].clone(memory_format=torch.contiguous_format)
            addresses[at] = inputs[at].data_ptr()
        outputs = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in self._at(sizes)
        ]
        words = self.execution.run(sizes, addresses + [y.data_ptr() for y in outputs])
        for at in self._written.intersection(copied):
            tensors[at].copy_(inputs[at])
        if words is not None:
            self._check(words)
        return outputs

    def _check(self, words: Any) -> None:
        """As in PyTorch, bad data raises an error on the CPU, and a device-side assertion on a GPU."""
        if words.is_cuda:
            torch._assert_async(~words.any(), "gputune: an index is out of range, or an integer is divided by zero")
        elif fault := self.execution.fault(words.numpy()):
            raise (IndexError if "index" in fault.rpartition("'")[2] else RuntimeError)(fault)


def _evaluated(layouts: Sequence[Any], sizes: Sizes) -> list[Any]:
    distinct = {each: (values_of(each[0], sizes), values_of(each[1], sizes), each[2]) for each in set(layouts)}
    return [distinct[each] for each in layouts]
