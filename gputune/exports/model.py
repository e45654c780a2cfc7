"""The Plan of a model that is being exported, and the entries of its kernels."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gputune.core.errors import InputError
from gputune.core.files import PathLike
from gputune.core.kernel import Kernel
from gputune.core.trial import DEFAULT
from gputune.core.workload import Workload
from gputune.graph.sizes import Mismatch
from gputune.library.entry import GENERATED, Entry
from gputune.library.loader import KernelLoader
from gputune.library.lookup import Catalog
from gputune.library.planning import Network
from gputune.plan.plan import Plan
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.ops import OPERATORS

Shapes = Mapping[str, Sequence[int]] | None


def planned(
    model: Any,
    shapes: Shapes,
    example_inputs: Any,
    catalog: Catalog,
    device: str,
    **options: Any,
) -> tuple[Plan, list[Entry]]:
    """The catalog's entries come back, with those that the model needs besides."""
    entries, target = catalog.entries, catalog.target
    with tempfile.TemporaryDirectory() as scratch:
        path, shapes = _as_onnx(model, shapes, example_inputs, Path(scratch))
        loader = KernelLoader(catalog, None, strict=False, may_compile=True)
        network = Network(loader, path, **options)
    known = {entry.name: entry for entry in entries if entry.workload["op"] in OPERATORS}

    def obtain(workload: Workload, is_task: bool) -> Kernel:
        if workload.name not in known:
            tunable = BuiltInKernel(workload, target)
            # A similar layer's winner, or the default.
            known[workload.name] = Entry.untuned(tunable, [], device, loader.lookup(workload).config)
        return known[workload.name].kernel

    try:
        plan = network.plan(shapes or {}, obtain)
    except Mismatch as error:
        raise InputError(f"these ranges cannot be exported, as {error}; fix that size, or narrow its range") from error
    if network.texts.ports:
        raise InputError(f"an exported model takes and gives numbers, but {min(network.texts.ports)!r} is text")
    generated = [
        Entry({"op": GENERATED, "name": name}, [], device, target, DEFAULT, {}, kernel, "")
        for name, kernel in plan.kernels.items()
        if name not in known
    ]
    added = [entry for name, entry in known.items() if name in plan.kernels and entry not in entries]
    return plan, [*entries, *added, *generated]


def _as_onnx(model: Any, shapes: Shapes, example_inputs: Any, folder: Path) -> tuple[PathLike, Shapes]:
    if not hasattr(model, "named_modules"):
        if example_inputs is not None:
            raise InputError("example_inputs is for a PyTorch module; an ONNX file takes shapes")
        return model, shapes
    from gputune.frontend.torch.exported import module_to_onnx

    return module_to_onnx(model, example_inputs, shapes, folder)
