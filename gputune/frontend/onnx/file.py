"""Opens an ONNX file within the limits, and keeps its external data inside its folder."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gputune.core.errors import Error, InputError, shown
from gputune.core.files import PathLike, user_path
from gputune.core.shapes import MAX_RANK
from gputune.frontend.onnx.structure import require_few_nodes, require_sound_names, subgraphs

OLDEST_OPSET = 9  # an older file is converted to it
MAX_FILE_BYTES = 2**31  # protobuf's own limit
MAX_CONSTANT_ELEMENTS = 2**31


def import_onnx() -> Any:
    try:
        import onnx
    except ImportError as error:
        raise Error("reading ONNX files needs the onnx package; install it with: pip install onnx") from error
    return onnx


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    """onnx raises many kinds of error for a malformed model, most of them plain Exceptions."""
    try:
        yield
    except Exception as error:
        raise InputError(f"{place}: {error}") from error


def read_model(source: PathLike) -> Any:
    onnx = import_onnx()
    from google.protobuf.message import DecodeError

    path = user_path("the model", source)
    try:
        if path.is_fifo() or path.is_char_device():
            raise InputError(f"cannot read {source}: it is not a regular file")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{source} is larger than the limit of 2 GiB; save its weights as external data")
        model = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from error
    except DecodeError as error:
        raise InputError(f"{source} is not an ONNX model, or is damaged: {error}") from error
    if not model.graph.output:
        raise InputError(f"{source} is not an ONNX model: it has no graph with outputs")
    with blaming(str(source)):
        require_few_nodes(model)
        if model.functions:
            from onnx.inliner import inline_local_functions

            model = inline_local_functions(model)
        require_sound_names(model.graph)
    if model.graph.sparse_initializer:
        raise InputError(f"{source} has sparse weights, which gputune does not read")
    for tensor in stored_tensors(model.graph):
        require_bounded(tensor.name, tuple(tensor.dims))
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            # Beside the path as given: in a download cache, the file itself is a link to elsewhere.
            _read_external(tensor, Path(source).expanduser().parent.resolve())
    if 0 < opset_of(model) < OLDEST_OPSET:
        with blaming(f"{source} has opset {opset_of(model)}, and onnx cannot convert it to {OLDEST_OPSET}"):
            return _converted(model)
    return model


def _converted(model: Any) -> Any:
    from onnx import checker, version_converter

    context = checker.C.CheckerContext()  # the converter trusts the nodes to be well formed
    context.ir_version, context.opset_imports = (
        model.ir_version,
        {each.domain: each.version for each in model.opset_import},
    )
    for node in model.graph.node:
        checker.check_node(node, context)
    return version_converter.convert_version(model, OLDEST_OPSET)


def opset_of(model: Any) -> int:
    return int(max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0))


def require_bounded(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) > MAX_RANK or math.prod(shape) > MAX_CONSTANT_ELEMENTS:
        raise InputError(
            f"constant {name!r} of shape {shown(list(shape))} is past the limits of {MAX_RANK} axes and 2^31 elements"
        )
    if min(shape, default=0) < 0:
        raise InputError(f"constant {name!r} has a negative size in its shape {list(shape)}")


def stored_tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for inner in subgraphs(node):
            yield from stored_tensors(inner)


def _read_external(tensor: Any, folder: Path) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    try:
        path = (folder / location).resolve()
        if not path.is_relative_to(folder):
            raise ValueError("it lies outside the model's folder")
        if not path.is_file():
            raise ValueError("there is no such file")
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", path.stat().st_size - offset))
        if (
            min(offset, length) < 0
            or offset + length > path.stat().st_size
            or length > 16 * max(1, math.prod(tensor.dims))
        ):
            raise ValueError("its size does not match")
        with path.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot read the external data {location!r} of {tensor.name!r}: {error}") from error
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
