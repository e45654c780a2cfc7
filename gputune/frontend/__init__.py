"""From networks to tasks: built-in layer lists, CSV files, ONNX models and PyTorch modules."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gputune.core.errors import InputError
from gputune.core.files import typed_path
from gputune.frontend.networks import NETWORKS, network_tasks
from gputune.tuner.task import TaskList

LAYER_LIST_SUFFIXES = (".csv", ".tsv", ".txt")


def load_tasks(
    source: Any,
    *,
    batch: int | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    sequence: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    example_inputs: Any = None,
) -> TaskList:
    """The tasks of a built-in network, a .csv or .onnx file, or a torch.nn.Module. Equal layers are merged."""
    options = {"batch": batch, "dtype": dtype, "layout": layout, "sequence": sequence, "shapes": shapes}
    given: dict[str, Any] = {
        name: value for name, value in (options | {"example_inputs": example_inputs}).items() if value is not None
    }
    kind = source_kind(source)
    if unused := [name for name in given if name not in source_options(source)]:
        raise InputError(
            f"{unused[0]} does not apply to {source if isinstance(source, str | os.PathLike) else 'a module'}"
        )
    if kind == "network":
        return network_tasks(source, **given)
    if kind == "layer list":
        from gputune.frontend.layer_list import read_layer_list

        return read_layer_list(typed_path("the layer list", source))
    from gputune.graph.fusion import graph_tasks

    if kind == "onnx":
        from gputune.frontend.onnx_graph import OnnxModel

        return graph_tasks(OnnxModel(source).graph(shapes or {}))
    from gputune.frontend.torch_graph import trace

    return graph_tasks(trace(source, example_inputs).graph)


def source_kind(source: Any) -> str:
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        return "module"
    if isinstance(source, str) and source in NETWORKS:
        return "network"
    suffix = Path(source).suffix.lower() if isinstance(source, str | os.PathLike) else None
    if suffix in LAYER_LIST_SUFFIXES:
        return "layer list"
    if suffix == ".onnx":
        return "onnx"
    raise InputError(
        f"{source!r} is not a built-in network ({', '.join(NETWORKS)}), a .csv or .onnx file, or a torch.nn.Module"
    )


def source_options(source: Any) -> tuple[str, ...]:
    """The keywords of `load_tasks` that apply to the source."""
    kind = source_kind(source)
    if kind == "network":
        return ("batch", "dtype", NETWORKS[source].option)
    return {"layer list": (), "onnx": ("shapes",), "module": ("example_inputs",)}[kind]
