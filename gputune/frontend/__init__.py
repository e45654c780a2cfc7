"""From networks to tasks: built-in layer lists, CSV, Python and T1 files, ONNX models and PyTorch modules."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gputune.core.errors import InputError
from gputune.core.files import typed_path
from gputune.core.json_file import is_json
from gputune.frontend.layers.networks import NETWORKS, network_tasks
from gputune.frontend.option_checks import refuse_idle, require_float32
from gputune.frontend.task_file import read_task_file
from gputune.graph.ir import WeightFormat
from gputune.templates.ops.dense import Dense
from gputune.tuner.task import FunctionTask, Task, TaskList, at_precision

LAYER_LIST_SUFFIXES = (".csv", ".tsv", ".txt")
ANY_SOURCE = ("precision", "weight_bits", "group")
NAMING_OPTIONS = ("batch", "dtype", "layout", "sequence", "fused", *ANY_SOURCE, "cache_length")  # in the records' order


def load_tasks(
    source: Any,
    *,
    batch: int | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    sequence: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    example_inputs: Any = None,
    precision: str | None = None,
    fused: bool | None = None,
    weight_bits: int | None = None,
    group: int | None = None,
    cache_length: int | None = None,
    samples: Sequence[Mapping[str, Any]] | None = None,
) -> TaskList:
    """The tasks of a built-in network, a .csv, .onnx, .py or .json file, or a module. Equal layers are merged.

    With no `example_inputs`, a module that is patched or compiled gives the tasks that it has met.

    `precision`, "tf32" or "split", is for all float32 dense layers and convolutions. Without it, a module on a GPU
    has TF32 where PyTorch would use it. `weight_bits` quantizes the dense layers whose weights are constant.
    For an ONNX file, `dtype`, `samples` and `cache_length` are as in `Library.model`.
    """
    options: dict[str, Any] = {"batch": batch, "dtype": dtype, "layout": layout, "sequence": sequence, "shapes": shapes}
    options |= {"fused": fused, "precision": precision, "weight_bits": weight_bits, "group": group}
    options |= {"example_inputs": example_inputs, "cache_length": cache_length, "samples": samples}
    given = {name: value for name, value in options.items() if value is not None}
    tasks = source_tasks(source, given)
    refuse_idle(_shown(source), tasks, given)
    return tasks


def source_tasks(source: Any, options: Mapping[str, Any]) -> TaskList:
    """`load_tasks` for one source among several, of which another may have the layers that an option is for."""
    if unused := [name for name in options if name not in source_options(source)]:
        raise InputError(f"{unused[0]} does not apply to {_shown(source)}")
    require_float32(precision := options.get("precision"), options.get("dtype"))
    if "group" in options and "weight_bits" not in options:
        raise InputError("group is for quantized weights; give weight_bits too")
    given = {name: value for name, value in options.items() if name not in ANY_SOURCE}
    tasks = _read(source, given, WeightFormat.checked(options.get("weight_bits"), options.get("group")))
    functions = [task for task in tasks if isinstance(task, FunctionTask)]
    tasks = (
        TaskList((task for task in tasks if not isinstance(task, FunctionTask)), tasks.untuned) if functions else tasks
    )
    network = _network_name(source, options)
    lowered = (_changed(task, at_precision(task.workload, precision)) if precision else task for task in tasks)
    return TaskList(
        [*(replace(task, _networks=((network, task.count),)) for task in lowered), *functions], tasks.untuned
    )


def _shown(source: Any) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "a module"


def _network_name(source: Any, options: Mapping[str, Any]) -> str:
    name = Path(source).name if isinstance(source, str | os.PathLike) else type(source).__name__
    chosen = [f"{option}={options[option]}" for option in NAMING_OPTIONS if option in options]
    shapes = [f"{tensor}={'x'.join(map(str, shape))}" for tensor, shape in options.get("shapes", {}).items()]
    return " ".join([name, *chosen, *shapes])


def _changed(task: Task, workload: Any) -> Task:
    """A layer that is named after its workload is named after the new one."""
    layers = tuple(workload.name if name == task.workload.name else name for name in task.layers)
    return Task(workload, task.count, layers[0], layers=layers)


def _quantized(task: Task, weights: WeightFormat | None) -> Task:
    dense = task.workload
    if not weights or not isinstance(dense, Dense):
        return task
    if dense.weight_bits and (dense.weight_bits, dense.group) != weights:
        raise InputError(
            f"the list gives {task.name!r} weight_bits {dense.weight_bits} and group {dense.group}, but the options "
            f"ask for {weights.bits} and {weights.group}; leave out one or the other"
        )
    return _changed(task, weights.applied(dense))


def _read(source: Any, given: Mapping[str, Any], weights: WeightFormat | None) -> TaskList:
    kind = source_kind(source)
    if kind == "python":
        return read_task_file(typed_path("the Python file", source))
    if kind == "problem":
        from gputune.frontend.kernel_tuner.problem import read_problem

        return TaskList([Task(read_problem(typed_path("the problem file", source)))])
    if kind in ("network", "layer list"):
        from gputune.frontend.layers.reader import read_layer_list

        tasks = (
            network_tasks(source, **given)
            if kind == "network"
            else read_layer_list(typed_path("the layer list", source))
        )
        return TaskList((_quantized(task, weights) for task in tasks), tasks.untuned)
    if kind == "onnx":
        from gputune.frontend.onnx.tasks import onnx_tasks

        return onnx_tasks(source, weights, **given)
    from gputune.frontend.torch.tasks import module_tasks

    return module_tasks(source, given.get("example_inputs"), weights)


def source_kind(source: Any) -> str:
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        return "module"
    if isinstance(source, str) and source in NETWORKS:
        return "network"
    suffix = Path(source).suffix.lower() if isinstance(source, str | os.PathLike) else None
    if suffix in LAYER_LIST_SUFFIXES:
        return "layer list"
    if suffix in (".onnx", ".py"):
        return "onnx" if suffix == ".onnx" else "python"
    if suffix and is_json(Path(source)):
        return "problem"
    raise InputError(
        f"{source!r} is not a built-in network ({', '.join(NETWORKS)}), a .csv, .onnx, .py or .json file, "
        "or a torch.nn.Module"
    )


def source_options(source: Any) -> tuple[str, ...]:
    """The keywords of `load_tasks` that apply to the source."""
    kind = source_kind(source)
    if kind in ("python", "problem"):
        return ()
    if kind == "network":
        option = NETWORKS[source].option
        return ("batch", "dtype", *ANY_SOURCE, option, *(["fused"] if option == "sequence" else []))
    own = {"layer list": (), "onnx": ("shapes", "cache_length", "dtype", "samples"), "module": ("example_inputs",)}
    return (*ANY_SOURCE, *own[kind])
