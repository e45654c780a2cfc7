"""The Plan of a model that is being exported, and the entries of its kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

from gputune.core.errors import InputError
from gputune.core.kernel import Kernel
from gputune.core.space import Config
from gputune.core.symbols import TooManyParts
from gputune.core.trial import DEFAULT
from gputune.core.workload import Workload
from gputune.library.choice import Chooser
from gputune.library.entry import GENERATED, Entry
from gputune.library.loader import KernelLoader
from gputune.library.lookup import Catalog
from gputune.library.planning import OnnxNetwork, Options, plan_model
from gputune.plan.plan import Plan
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.ops import OPERATORS

Shapes = Mapping[str, Sequence[int]] | None


class _Collector(Chooser):
    """It loads no kernel, and makes an entry of each that the files lack."""

    def __init__(self, catalog: Catalog, device: str) -> None:
        super().__init__(KernelLoader(catalog, None, strict=False, may_compile=True))
        self.entries = {entry.name: entry for entry in catalog.entries if entry.workload["op"] in OPERATORS}
        self._device = device

    def obtain(self, workload: Workload, config: Config | None, is_task: bool) -> tuple[str, Kernel]:
        if workload.name not in self.entries:
            tunable = BuiltInKernel(workload, self.loader.catalog.target)
            config = config or self.loader.lookup(workload).config  # a similar layer's winner, or the default
            self.entries[workload.name] = Entry.untuned(tunable, [], self._device, config)
        return workload.name, self.entries[workload.name].kernel


def planned(
    model: Any,
    shapes: Shapes,
    example_inputs: Any,
    for_onnx: Mapping[str, Any],
    catalog: Catalog,
    device: str,
    options: Options,
) -> tuple[Plan, list[Entry]]:
    """The catalog's entries come back, with those that the model needs besides."""
    collector = _Collector(catalog, device)
    try:
        plan = _plan(model, shapes, example_inputs, for_onnx, options, collector)
    except TooManyParts as error:
        raise InputError(f"these ranges cannot be exported, as {error}; fix that size, or narrow its range") from error
    added = [
        collector.entries.get(name)
        or Entry({"op": GENERATED, "name": name}, [], device, catalog.target, DEFAULT, {}, kernel, "")
        for name, kernel in plan.kernels.items()
    ]
    return plan, [*catalog.entries, *(entry for entry in added if entry not in catalog.entries)]


def _plan(
    model: Any, shapes: Shapes, example_inputs: Any, for_onnx: Mapping[str, Any], options: Options, chooser: Chooser
) -> Plan:
    if hasattr(model, "named_modules"):
        from gputune.frontend.torch.exported import ExportedModule

        if given := [name for name, value in for_onnx.items() if value is not None]:
            raise InputError(f"{given[0]} is for an ONNX file, not for a PyTorch module")
        module = ExportedModule(model, example_inputs, shapes)
        return plan_model(module.graph, module.sizes, module.output_names, options, chooser)
    if example_inputs is not None:
        raise InputError("example_inputs is for a PyTorch module; an ONNX file takes shapes")
    plan = (network := OnnxNetwork(model, options, **for_onnx, shapes=shapes)).plan(shapes or {}, chooser)
    if network.texts.ports:
        raise InputError(f"an exported model takes and gives numbers, but {min(network.texts.ports)!r} is text")
    return plan
