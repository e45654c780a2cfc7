"""`load`, and the library of kernels that it returns."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gputune.backend.gpu import Gpu, count_gpus, uses_gpu
from gputune.core.errors import Error, InputError
from gputune.core.files import PathLike
from gputune.core.target import TARGETS, find_target
from gputune.core.workload import Workload
from gputune.exports.folder import read_folder
from gputune.library.call import BoundKernel
from gputune.library.checks.recorded import WrongRow, wrong_rows
from gputune.library.entry import Entry
from gputune.library.loader import KernelLoader
from gputune.library.lookup import Catalog, Match
from gputune.library.operators import Operators
from gputune.library.quantized import Quantized
from gputune.library.ranged_call import RangedKernel
from gputune.library.user_call import FreeKernel
from gputune.plan.plan import Plan
from gputune.store.file import path_list, read_records
from gputune.store.series import all_series, best_series
from gputune.templates.user import Template
from gputune.tuner.task import Task, task_list

if TYPE_CHECKING:
    from gputune.integrations.backend import Backend
    from gputune.runtime.model import Model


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
    plans: list[Plan] = []
    wrong: list[WrongRow] = []
    for path in path_list("source", () if source is None else source):
        if path.is_dir():
            entries += (export := read_folder(path)).entries
            plans += [export.plan] if export.plan else []
        elif compile:
            recorded = all_series(read_records(path))
            entries += [Entry.of_series(one) for one in best_series(recorded) if one.is_kernel and one.winner]
            wrong += wrong_rows(recorded)
        else:
            raise InputError(f"compile=False needs export folders, which hold cubins, and {path} is not one")
    library = _library(entries, "cuda" if uses_gpu(runner) else "offline", target, strict, compile, wrong)
    library._plans = plans
    return library


def _library(
    entries: Sequence[Entry],
    runner: str,
    target: str | None,
    strict: bool,
    compile: bool,
    wrong: Sequence[WrongRow] = (),
) -> "Library":
    if runner == "cuda":
        count_gpus()
        gpu = Gpu()
        if target is not None and find_target(target).name != gpu.info.target.name:
            raise Error(
                f'target is {target}, but the current GPU is {gpu.info.name}; runner "offline" takes any target'
            )
        catalog = Catalog(entries, gpu.info.name, gpu.info.target, wrong)
        return Library(KernelLoader(catalog, gpu, strict, compile))
    only_target = target is None and len({entry.target.name for entry in entries}) == 1
    chosen = entries[0].target if only_target else find_target(target)
    catalog = Catalog(entries, None, chosen, [row for row in wrong if row.device == chosen.name])
    return Library(KernelLoader(catalog, None, strict, compile))


class Library(Operators):
    """Made by `load`. Safe to call from several threads."""

    def __init__(self, loader: KernelLoader) -> None:
        super().__init__(loader)
        self._plans: Sequence[Plan] = ()  # of the exports' models

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved module that is patched holds its library's kernels, and needs none of their files."""
        loader, name = self._loader, self._loader.catalog.target.name
        place = ("cuda", None) if loader.gpu else ("offline", name if name in TARGETS else None)
        return _library, (loader.catalog.entries, *place, loader.strict, loader.may_compile, loader.catalog.wrong)

    @cached_property
    def backend(self) -> "Backend":
        """For torch.compile(module, backend=lib.backend). Its options are the keywords of `patch`."""
        from gputune.integrations.backend import Backend

        return Backend(self._loader)

    def lookup(self, workload: Workload | Template | Task) -> Match:
        """Which kernel the workload gets, and on what evidence. With ranges: an untuned piece's, or else the last's."""
        matches = [self._loader.lookup(piece) for piece in self._pieces(workload)]
        return next((match for match in matches if not match._is_tuned), matches[-1])

    def prepare(self, tasks: Iterable[Task | Workload | Template]) -> None:
        """Compile, load and check the kernels of these tasks now, so that no call has to."""
        for workload in (piece for task in task_list(tasks) for piece in self._pieces(task)):
            self._loader.kernel(workload)
            if isinstance(workload, Workload) and workload.ranges:
                self._loader.catalog.add_ranges([workload])

    def bind(self, workload: Workload | Template | Task | str, **fixed: Any) -> BoundKernel | RangedKernel | FreeKernel:
        """The fast path: fixes inputs such as `w` and `bias`, and repacks them once. Bind again if they change.

        A kernel of your own may be given by its name, and then needs none of its files.
        """
        workload = self._loader.catalog.named(workload) if isinstance(workload, str) else workload
        workload, fixed = _workload(workload), {name: array for name, array in fixed.items() if array is not None}
        if isinstance(workload, Workload) and workload.in_place:
            raise InputError(f"{workload.describe()} writes to a cache, so it runs only as part of a model")
        if isinstance(packed := fixed.get("w"), Quantized):
            if (packed.bits, packed.group) != (
                getattr(workload, "weight_bits", None),
                getattr(workload, "group", None),
            ):
                raise InputError(
                    f"w has {packed.bits} bits in groups of {packed.group}, which {workload} does not take"
                )
            fixed |= {"w": packed.codes, "scales": packed.scales}
        if isinstance(workload, Workload) and workload.ranges:
            return RangedKernel(self._loader, workload, fixed)
        program = self._loader.kernel(workload).program
        return (BoundKernel if program.kernel.is_plain else FreeKernel)(program, fixed)

    def _pieces(self, given: object) -> Sequence[Workload | Template]:
        workload = _workload(given)
        return self._loader.catalog.pieces(workload) if isinstance(workload, Workload) else [workload]

    def patch(
        self,
        module: Any,
        example_inputs: Any = None,
        *,
        compare: bool = True,
        freeze: bool = False,
        precision: str | None = None,
        weight_bits: int | None = None,
        group: int | None = None,
    ) -> Any:
        """A view of a torch.nn.Module for inference, which shares its weights and runs on these kernels.

        With compare=False, a layer that has no recorded vendor time is taken without timing it against PyTorch.
        freeze=True promises that the weights stay as they are, so that they can be folded and joined.
        `precision`, "tf32" or "split", is for all float32 layers, whatever PyTorch's own settings are.
        `weight_bits` quantizes the dense layers' weights, in groups of `group`, and freezes them.
        """
        from gputune.integrations.patch import patch

        options = {"compare": compare, "freeze": freeze, "weight_bits": weight_bits, "group": group}
        return patch(self, module, example_inputs, options | {"precision": precision})

    def load_pretrained(self, source: PathLike, *, dtype: Any = None, revision: str | None = None) -> Any:
        """A patched Hugging Face causal language model, from a folder or a name on the hub: plain, GPTQ or AWQ.

        `dtype` is by default the checkpoint's, and float16 if that is quantized. `revision` is a branch, tag or commit.
        """
        try:
            from gputune.integrations.pretrained.model import load_model
        except ImportError as error:
            raise Error(f"load_pretrained needs: pip install 'transformers>=5.2' psutil torch ({error})") from error
        return self.patch(load_model(source, dtype, revision, self._loader.gpu))

    def model(
        self,
        path: PathLike | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        *,
        precision: str | None = None,
        weight_bits: int | None = None,
        group: int | None = None,
        cache_length: int | None = None,
        dtype: str | None = None,
        samples: Sequence[Mapping[str, Any]] | None = None,
    ) -> "Model":
        """A whole ONNX network on these kernels, or with no path the loaded export's model.

        `precision`, "tf32" or "split", is for its float32 layers. With `cache_length`, a decoder's past keys and values
        stay on the device, for that many tokens, and are no longer among its inputs and outputs.

        `dtype="float16"` runs a float32 file in that type, between inputs and outputs that keep theirs. With `samples`,
        a list of inputs as `run` takes them, layers that would overflow stay in float32, and the error is logged.
        """
        from gputune.runtime.model import Model

        if path is not None:
            from gputune.library.planning import OnnxNetwork, Options

            options = Options.checked(precision, weight_bits, group)
            return Model(self._loader, OnnxNetwork(path, options, cache_length, dtype, samples, shapes), shapes)
        if len(self._plans) != 1:
            raise InputError(
                f"with no path, model() needs one loaded export that was made with a model, not {len(self._plans)}"
            )
        if any(option is not None for option in (shapes, precision, weight_bits, group, cache_length, dtype, samples)):
            raise InputError(
                "an exported model's shapes, precision, weights and cache were settled when it was exported"
            )
        return Model(self._loader, self._plans[0])


def _workload(given: object) -> Workload | Template:
    workload = given.workload if isinstance(given, Task) else given
    if not isinstance(workload, Workload | Template):
        raise InputError(f"a workload, a Template or a Task is needed, not {given!r}")
    return workload
