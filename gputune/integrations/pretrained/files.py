"""A checkpoint's files, in a folder or on the hub: its settings and its tensors."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

from gputune.core.errors import InputError, shown
from gputune.core.files import PathLike, typed_path
from gputune.core.shapes import Shape

FLOATS = ("F16", "BF16", "F32", "F64")
PIECE = 2**20  # elements that are converted at a time


class Files:
    """From the hub, it downloads the settings at once, and weights only when they are asked for."""

    def __init__(self, source: PathLike, revision: str | None) -> None:
        self.folder = typed_path("the checkpoint", source)
        self._name, self._revision = None if self.folder.is_dir() else str(source), revision
        if self.folder.is_file():
            raise InputError(f"{source} is a file; give the folder that holds config.json and the safetensors files")
        if self._name is None and revision is not None:
            raise InputError(f"revision is for a model on the hub, and {source} is a folder")
        self.download()

    def download(self, *patterns: str) -> None:
        if self._name is None:
            return
        wanted = {"allow_patterns": ["*config.json", "*.safetensors.index.json", *patterns], "ignore_patterns": "*/*"}
        try:
            self.folder = Path(snapshot_download(self._name, revision=self._revision, **wanted))
        except Exception as error:  # the hub's and its HTTP client's, which share no base
            raise InputError(f"{self._name} is no folder, and the hub did not give it: {error}") from error

    def find(self, *patterns: str) -> list[Path]:
        return [path for pattern in patterns for path in sorted(self.folder.glob(pattern))]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, not {shown(content)}")
    return content


class Stored(NamedTuple):
    """A tensor in a file."""

    path: Path
    name: str
    shape: Shape
    dtype: str  # as safetensors spells it

    def mapped(self) -> Any:
        """The pages that get read count as this process's memory until the result is dropped."""
        with _opened(self.path) as file:
            return file.get_tensor(self.name)

    def check(self, shape: Shape, dtypes: Collection[str] = FLOATS) -> None:
        if self.shape != shape:
            raise InputError(f"{self} has the shape {list(self.shape)}, and the config asks for {list(shape)}")
        if self.dtype not in dtypes:
            raise InputError(f"{self} has the type {self.dtype}, and not {' or '.join(dtypes)}")

    def __str__(self) -> str:
        return f"the tensor {self.name} in {self.path}"


def stored_tensors(files: Files) -> list[Stored]:
    """From the headers alone."""
    tensors = []
    for path in _shards(files):
        with _opened(path) as file:
            headers = {name: file.get_slice(name) for name in file.offset_keys()}
            tensors += [Stored(path, name, tuple(one.get_shape()), one.get_dtype()) for name, one in headers.items()]
    return tensors


def pieces(shape: Shape) -> list[Any]:
    """Indices that cover a tensor. A matrix's rows come in multiples of 8, so that none splits a word of codes."""
    if len(shape) != 2 or not all(shape):
        return [...]
    step = max(PIECE // shape[1] // 8, 1) * 8
    return [slice(start, start + step) for start in range(0, shape[0], step)]


def _shards(files: Files) -> list[Path]:
    """AutoGPTQ puts its settings in the name, as in gptq_model-4bit-128g.safetensors."""
    for pattern in ("model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json", "*.safetensors"):
        if pattern.endswith(".safetensors"):
            files.download(pattern)
        if found := files.find(pattern):
            break
    else:
        raise InputError(f"{files.folder} has no safetensors file; gputune reads neither pickled weights nor GGUF")
    if len(found) > 1:
        raise InputError(f"{files.folder} has no one index for its files {shown([path.name for path in found])}")
    if found[0].suffix != ".json":
        return found
    if not isinstance(places := read_json(found[0]).get("weight_map"), dict) or not places:
        raise InputError(f"{found[0]} has no weight_map")
    for name in (names := sorted({str(name) for name in places.values()})):
        if Path(name).name != name or Path(name).suffix != ".safetensors":
            raise InputError(f"{found[0]} names {shown(name)}, which is no safetensors file of the same folder")
    files.download(*names)
    return [files.folder / name for name in names]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError, RuntimeError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
