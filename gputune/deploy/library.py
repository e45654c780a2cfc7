"""`load`, and the library of kernels that it returns."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gputune.backend.gpu import Gpu, count_gpus, uses_gpu
from gputune.core.dtype import dtype_name
from gputune.core.errors import Error, InputError, one_of
from gputune.core.files import PathLike
from gputune.core.shapes import broadcast_shape
from gputune.core.target import find_target
from gputune.core.workload import Workload
from gputune.deploy.call import BoundKernel
from gputune.deploy.entry import Entry
from gputune.deploy.folder import read_folder
from gputune.deploy.loader import KernelLoader
from gputune.deploy.lookup import Catalog, Match
from gputune.store.file import path_list, read_records
from gputune.store.series import all_series, best_series
from gputune.templates.ops.broadcast_add import BroadcastAdd
from gputune.templates.ops.conv2d import Conv2d
from gputune.templates.ops.dense import Dense
from gputune.templates.user import Template
from gputune.tuner.task import Task, task_list

if TYPE_CHECKING:
    from gputune.deploy.duel import Duels
    from gputune.deploy.model import Model
    from gputune.deploy.patch import PatchedModule


def load(
    source: PathLike | Iterable[PathLike] | None = None,
    runner: str = "auto",
    target: str | None = None,
    *,
    strict: bool = False,
    compile: bool = True,
) -> "Library":
    """Kernels from record files or export folders, or from None for the defaults. On a GPU, for the current one."""
    entries: list[Entry] = []
    for path in path_list("source", () if source is None else source):
        if path.is_dir():
            entries += read_folder(path)
        elif compile:
            best = best_series(all_series(read_records(path)))
            entries += [Entry.of_series(series) for series in best if series.is_kernel and series.winner]
        else:
            raise InputError(f"compile=False needs export folders, which hold cubins, and {path} is not one")
    if uses_gpu(runner):
        count_gpus()
        gpu = Gpu()
        if target is not None and find_target(target).name != gpu.info.target.name:
            raise Error(
                f'target is {target}, but the current GPU is {gpu.info.name}; runner "offline" takes any target'
            )
        return Library(KernelLoader(Catalog(entries, gpu.info.name, gpu.info.target), gpu, strict, compile))
    only_target = target is None and len({entry.target.name for entry in entries}) == 1
    catalog = Catalog(entries, None, entries[0].target if only_target else find_target(target))
    return Library(KernelLoader(catalog, None, strict, compile))


class Library:
    """Made by `load`. Safe to call from several threads."""

    def __init__(self, loader: KernelLoader) -> None:
        self._loader = loader
        self._duels: Duels = {}

    def lookup(self, workload: Workload | Template | Task) -> Match:
        """Which kernel the workload gets, and on what evidence."""
        return self._loader.lookup(_workload(workload))

    def prepare(self, tasks: Iterable[Task | Workload | Template]) -> None:
        """Compile and load the kernels of these tasks now, so that no call has to."""
        for workload in map(_workload, task_list(tasks)):
            if self._loader.serves(workload):
                self._loader.kernel(workload)

    def bind(self, workload: Workload | Template | Task, **fixed: Any) -> BoundKernel:
        """The fast path: fixes inputs such as `w` and `bias`, and repacks them once. Bind again if they change."""
        program = self._loader.kernel(_workload(workload)).program
        return BoundKernel(program, {name: array for name, array in fixed.items() if array is not None})

    def dense(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        residual: Any = None,
        activation: str | None = None,
        *,
        precision: str | None = None,
        out: Any = None,
    ) -> Any:
        dtype, shape = self._describe(x=x, w=w), tuple(x.shape)
        rows = tuple(size or 1 for size in shape[:-1])
        dense = Dense(rows + shape[-1:], w.shape, dtype, bias is not None, residual is not None, activation, precision)
        if rows != shape[:-1]:
            return self._empty(x, (*shape[:-1], dense.features), dtype, out)
        return self._loader.kernel(dense)(x, w, bias=bias, residual=residual, out=out)

    def conv2d(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        residual: Any = None,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        layout: str = "NCHW",
        activation: str | None = None,
        *,
        precision: str | None = None,
        out: Any = None,
    ) -> Any:
        dtype, shape = self._describe(x=x, w=w), tuple(x.shape)
        empty = shape[:1] == (0,)
        rest = (bias is not None, residual is not None, activation, precision)
        conv = Conv2d(
            (1, *shape[1:]) if empty else shape, w.shape, stride, padding, dilation, groups, layout, dtype, *rest
        )
        if empty:
            return self._empty(x, (0, *conv.output[1:]), dtype, out)
        return self._loader.kernel(conv)(x, w, bias=bias, residual=residual, out=out)

    def broadcast_add(
        self, a: Any, b: Any, activation: str | None = None, *, on_mismatch: str = "error", out: Any = None
    ) -> Any:
        """With on_mismatch="truncate", the larger of two sizes that cannot broadcast is cut to the smaller."""
        dtype = self._describe(a=a, b=b)
        if one_of("on_mismatch", on_mismatch, ("error", "truncate")) == "truncate":
            a, b = _truncated(a, b)
        if 0 in (*a.shape, *b.shape):
            return self._empty(a, broadcast_shape(tuple(a.shape), tuple(b.shape)), dtype, out)
        return self._loader.kernel(BroadcastAdd(a.shape, b.shape, dtype, activation))(a, b, out=out)

    def patch(self, module: Any, example_inputs: Any = None, *, compare: bool = True) -> "PatchedModule":
        """An inference copy of a torch.nn.Module, whose layers call these kernels where they are the faster.

        With compare=False, a layer that has no recorded vendor time is taken without timing it against PyTorch.
        """
        from gputune.deploy.patch import PatchedModule

        return PatchedModule(
            self._loader, module, example_inputs, self._duels if one_of("compare", compare, (True, False)) else None
        )

    def model(
        self, path: PathLike, shapes: Mapping[str, Sequence[int]] | None = None, *, precision: str | None = None
    ) -> "Model":
        """A whole ONNX network, on these kernels. precision="tf32" allows TF32 in its float32 layers."""
        from gputune.deploy.model import Model

        return Model(self._loader, path, shapes, precision)

    def _describe(self, **arrays: Any) -> str:
        """The arrays' one dtype."""
        for name, array in arrays.items():
            self._loader.arrays.of(name, array)
        dtypes = {name: dtype_name(array.dtype) for name, array in arrays.items()}
        if len(set(dtypes.values())) > 1:
            raise InputError(f"the arrays must have one dtype, not {dtypes}")
        return next(iter(dtypes.values()))

    def _empty(self, like: Any, shape: tuple[int, ...], dtype: str, out: Any) -> Any:
        if out is not None and self._describe(x=like, out=out) and tuple(out.shape) != shape:
            raise InputError(f"out must have shape {list(shape)}, not {list(out.shape)}")
        return self._loader.arrays.of("x", like).empty(shape, dtype) if out is None else out


def _workload(given: object) -> Workload | Template:
    workload = given.workload if isinstance(given, Task) else given
    if not isinstance(workload, Workload | Template):
        raise InputError(f"a workload, a Template or a Task is needed, not {given!r}")
    return workload


def _truncated(a: Any, b: Any) -> tuple[Any, Any]:
    for axis in range(-min(a.ndim, b.ndim), 0):
        sizes = a.shape[axis], b.shape[axis]
        if sizes[0] != sizes[1] and 1 not in sizes:
            number = max(a.ndim, b.ndim) + axis
            warnings.warn(
                f"axis {number} has sizes {sizes[0]} and {sizes[1]}; cutting it to {min(sizes)} drops data",
                stacklevel=3,
            )
            cut = (..., slice(min(sizes)), *[slice(None)] * (-axis - 1))
            a, b = a[cut], b[cut]
    return a, b
