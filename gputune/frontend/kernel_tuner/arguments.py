"""A problem's arguments and reference arguments, as NumPy arrays and scalars."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gputune.core.errors import InputError, one_of, shown, whole_number
from gputune.core.json_file import NUMBER, Fields
from gputune.core.text import read_limited
from gputune.core.workload import Array
from gputune.frontend.kernel_tuner.expression import MANY_STEPS, Expression

MOST_ELEMENTS = 2**30  # of all the arrays
FLOATS = {"half": "float16", "float": "float32", "double": "float64"}
TYPE = re.compile(r"(half|float|double)(2|4|8|16)?|bool|u?int(?:8|16|32|64)")
FILL_TYPES = ("Constant", "Random", "Generator", "BinaryRaw", "BinaryHDF")


def located(folder: Path, name: str) -> Path:
    """Beside the problem file, or else where Kernel Tuner also looks."""
    return next((each for each in (folder / name, Path(name), folder.parent / name) if each.exists()), folder / name)


class Arguments:
    """`names` are for the expressions of sizes."""

    def __init__(self, specs: list[Fields], names: Mapping[str, Any], folder: Path) -> None:
        self._names, self._folder, self._elements = names, folder, 0
        self.passed: dict[str, Any] = {}
        self.constants: dict[str, Any] = {}
        self.writable: list[str] = []
        for index, spec in enumerate(specs):
            name = spec.get("Name", str, default=f"argument{index}")
            if name in self.passed or name in self.constants:
                raise InputError(f"two arguments are named {shown(name)}")
            memory = one_of(spec.place("MemoryType"), spec.get("MemoryType", str), ("Scalar", "Vector", "Symbol"))
            value = self._value(spec, memory == "Scalar" or (memory == "Symbol" and "Size" not in spec), index)
            if memory == "Symbol":
                self.constants[name] = value
            elif spec.values.get("MemType") == "Constant":  # Kernel Tuner passes it as a parameter too
                self.constants[name], self.passed[f"{name}_argument"] = value, value.copy()
            else:
                self.passed[name] = value
                self.writable += [name] * (memory == "Vector" and spec.values.get("AccessType") != "ReadOnly")

    def expected(self, spec: Fields) -> tuple[str, Array]:
        """A reference argument's target, and the right values for it."""
        arrays = [name for name, value in self.passed.items() if isinstance(value, np.ndarray)]
        name = one_of(spec.place("TargetName"), spec.get("TargetName", str), arrays)
        if spec.get("FillType", str) == "Random":
            raise InputError(f"{spec.place('FillType')} is Random, which no kernel's output could match")
        return name, self._filled(spec, self.passed[name].dtype, self.passed[name].size, 0)

    def _value(self, spec: Fields, is_scalar: bool, seed: int) -> Any:
        if (kind := spec.get("Type", str)) == "custom":
            dtype, lanes = "uint8", whole_number(spec.place("TypeSize"), spec.get("TypeSize", int), 1)
            one_of(f"{spec.place('FillType')}, for a custom type,", spec.get("FillType", str), ["BinaryRaw"])
        elif found := TYPE.fullmatch(kind):
            dtype, lanes = FLOATS.get(found[1], kind), int(found[2] or 1)
        else:
            raise InputError(f"{spec.place('Type')} must be a type such as float, half2 or int32, not {shown(kind)}")
        values = self._filled(spec, np.dtype(dtype), lanes * (1 if is_scalar else self._size(spec)), seed)
        if is_scalar:
            return values.view(f"V{values.nbytes}" if lanes > 1 else dtype)[0]
        return values

    def _size(self, spec: Fields) -> int:
        place = spec.place("Size")
        size = Expression(place, str(spec.get("Size", *NUMBER, str)), self._names, MANY_STEPS)(self._names)
        return whole_number(place, int(size) if isinstance(size, float) and abs(size) < 2**63 else size, 1)

    def _filled(self, spec: Fields, dtype: np.dtype[Any], count: int, seed: int) -> Array:
        self._elements += count
        if self._elements > MOST_ELEMENTS:
            raise InputError(f"with {spec.place('Size')}, the arrays pass the limit of 2^30 elements")
        fill = one_of(spec.place("FillType"), spec.get("FillType", str, default="Constant"), FILL_TYPES)
        if fill == "Constant":
            return np.full(count, _cast(spec.place("FillValue"), spec.get("FillValue", *NUMBER), dtype))
        if fill == "Random":
            seed = spec.get("RandomSeed", int, default=seed)
            top = _cast(spec.place("FillValue"), spec.get("FillValue", *NUMBER, default=0), dtype)
            scale = float(top) or (1 if dtype.kind == "f" else 100)
            drawn = np.random.default_rng(abs(seed)).random(count)
            return (drawn < 0.5 if dtype.kind == "b" else drawn * scale).astype(dtype)
        place, source = spec.place("DataSource"), spec.get("DataSource", str)
        if fill == "Generator":
            with np.errstate(all="ignore"):
                values = Expression(place, source, ["i"])({"i": np.arange(count, dtype=np.float64)})
            return np.full(count, _cast(place, values, dtype))
        path = located(self._folder, source)
        if fill == "BinaryHDF":
            return _cast(place, _dataset(path, spec.get("Name", str, default=""), count), dtype)
        if path.is_file() and (size := path.stat().st_size) != count * dtype.itemsize:
            raise InputError(f"{path} has {size:,} bytes, but {count:,} of {dtype} take {count * dtype.itemsize:,}")
        return np.frombuffer(read_limited(path, count * dtype.itemsize), dtype)


def _cast(place: str, values: Any, dtype: np.dtype[Any]) -> Array:
    """A fraction is cut off as in C, but a value that the type cannot hold is an error."""
    if isinstance(values, list) or (given := np.asarray(values)).dtype.kind not in "biuf":
        raise InputError(f"{place} must give numbers that {dtype} can hold, not {shown(values)}")
    with np.errstate(all="ignore"):
        cast = given.astype(dtype)
    lost = np.isinf(cast) & np.isfinite(given) if dtype.kind == "f" else cast != np.trunc(given)
    if lost.any():
        raise InputError(f"{place} gives {given[lost][0]}, which {dtype} cannot hold")
    return cast


def _dataset(path: Path, name: str, count: int) -> Any:
    try:
        with h5py.File(path) as file:
            dataset = file.get(next(iter(file)) if len(file) == 1 else name or "/")
            if not isinstance(dataset, h5py.Dataset) or dataset.size != count:
                raise InputError(f"{path} needs a dataset of {count:,} numbers, as its only one or named {name!r}")
            return np.reshape(dataset, -1)
    except OSError as error:
        raise InputError(f"cannot read {path} as HDF5: {error}") from error
