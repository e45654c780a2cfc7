"""`export`: the winners of one device, as a folder that works without gputune."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from gputune.backend import nvrtc
from gputune.core.errors import Error, InputError
from gputune.core.files import PathLike, user_path
from gputune.core.kernel import identifier
from gputune.core.space import config_key
from gputune.core.trial import DEFAULT, ESTIMATED, MEASURED, UNCHECKED, TrialError
from gputune.core.versions import hashed_part
from gputune.core.workload import Workload
from gputune.exports import folder, replacing
from gputune.exports.c.launcher import launcher_files
from gputune.exports.layer_names import Claim, family, with_layer_names
from gputune.exports.model_files import WEIGHTS, model_files
from gputune.library.checks.generated import generated_probes
from gputune.library.checks.probe import operator_probes
from gputune.library.checks.recorded import wrong_rows
from gputune.library.checks.verdicts import REPORT
from gputune.library.entry import GENERATED, Entry
from gputune.library.lookup import Catalog
from gputune.plan.plan import Plan
from gputune.store import hdf5
from gputune.store.file import read_records
from gputune.store.record import STOCK, VENDOR, Record, to_json
from gputune.store.series import Series, all_series, best_series, not_outdated, on_one_device
from gputune.store.table import Table
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.ops import OPERATORS, workload_from_dict
from gputune.templates.user import Template, UserKernel
from gputune.tuner.task import Task, at_precision, task_list, tunable_of

NAMING_FLAG = re.compile(r"(-G|--device-debug)$|-I|-+(pre-)?include")

log = logging.getLogger("gputune")


def export(
    records: PathLike,
    output: PathLike,
    *,
    target: str | None = None,
    device: str | None = None,
    for_tasks: Iterable[Task | Workload] = (),
    measured_only: bool = False,
    prefix: str = "gputune",
    model: Any = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    example_inputs: Any = None,
    precision: str | None = None,
    weight_bits: int | None = None,
    group: int | None = None,
    cache_length: int | None = None,
    dtype: str | None = None,
    samples: Sequence[Mapping[str, Any]] | None = None,
) -> None:
    """Write each layer's best kernel to the folder `output`.

    Layers of `for_tasks` with no winner get the default, and their names come before those in the records.
    A layer with ranges has a kernel for each of its pieces. `model` adds a whole network: an ONNX file, or a PyTorch
    module with its `example_inputs`. The arguments after it are those of `Library.model`.
    """
    options = {"precision": precision, "weight_bits": weight_bits, "group": group}
    for_onnx = {"cache_length": cache_length, "dtype": dtype, "samples": samples}
    for name, value in {"shapes": shapes, "example_inputs": example_inputs, **options, **for_onnx}.items():
        if model is None and value is not None:
            raise InputError(f"{name} is for an export with a model; give model= too")
    identifier("prefix", prefix)
    destination = checked_destination(output, records)
    table = read_records(records)
    kernels = [series for series in all_series(table) if series.is_kernel]
    if not kernels:
        raise InputError(f"{records} holds no kernels to export")
    recorded = on_one_device(kernels, device, target)
    chosen = best_series(recorded, by=("workload",))
    latest = {series.key for series in not_outdated(kernels, by=("workload",))}
    if edited := [series.name for series in chosen if series.key not in latest]:
        log.warning("Tuned for another target since, with another source or reference: %s.", ", ".join(edited))
    leading = max(chosen, key=lambda series: series.latest.evidence == MEASURED)
    winners = [series for series in chosen if series.winner]
    entries = [replace(Entry.of_series(one), check=_brief(one.winner.check)) for one in winners if one.winner]
    tasks = [task for task in task_list(for_tasks) if isinstance(task, Task)]
    entries, claims = _covering(tasks, entries, leading)
    wrong, plan = list(wrong_rows(recorded)), None
    if wrong:
        sound = (_not_wrong(entry, Catalog([entry], None, leading.target, wrong)) for entry in entries)
        entries = list(filter(None, sound))
    if model is not None:
        from gputune.exports.model import planned
        from gputune.library.planning import Options

        catalog = Catalog(entries, None, leading.target, wrong)
        plan, entries = planned(
            model,
            shapes,
            example_inputs,
            for_onnx,
            catalog,
            leading.latest.device,
            Options.checked(precision, weight_bits, group),
        )
    if not entries:
        raise InputError(f"{records} has no layer with a working kernel; --for adds a network's default kernels")
    if clashing := [name for name, count in Counter(entry.name for entry in entries).items() if count > 1]:
        raise InputError(f"two kernels have the name {clashing[0]}; give your own another")
    _report([entry for entry in entries if entry.workload["op"] != GENERATED], chosen, measured_only)

    compiler = nvrtc.supporting_compiler(leading.target)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        built = threads.map(lambda entry: _with_probes(_built(entry, leading), plan), entries)
        entries = sorted(built, key=lambda entry: entry.name)
    entries = with_layer_names(entries, recorded, claims)
    rows = {
        row
        for series in winners
        for row in (series.winner_row, series.kernel_row, series.vendor_row(VENDOR), series.vendor_row(STOCK))
        if row is not None
    }
    files = folder.kernel_files(entries, leading.latest.device, leading.target, compiler, has_model=plan is not None)
    files["records.h5"] = hdf5.encode(Table.of([_anonymous(table.record(row)) for row in sorted(rows)]))
    files |= model_files(plan) if plan else {}
    replacing.write_folder(destination, files | launcher_files(entries, prefix, plan, files.get(WEIGHTS)))


def checked_destination(output: PathLike, records: PathLike) -> Path:
    replacing.require_replaceable(destination := user_path("output", output))
    if user_path("records", records).is_relative_to(destination):
        raise InputError(f"{records} lies inside {output}, which the export would replace")
    return destination


def _anonymous(record: Record) -> Record:
    """An export goes to others."""
    return replace(record, host="", gpu_uuid="", check=_brief(record.check))


def _brief(check: str) -> str:
    """Without the host compiler's reason, which has paths in it."""
    return UNCHECKED if check.startswith(UNCHECKED) else check


def _covering(tasks: Sequence[Task], tuned: Sequence[Entry], leading: Series) -> tuple[list[Entry], list[Claim]]:
    """The entries, with a default for whatever no winner computes; and which kernels the tasks' layers have."""
    winners = {entry.name: entry for entry in tuned}
    for user in (tunable_of(task.workload, leading.target) for task in tasks if isinstance(task.workload, Template)):
        winner = winners.get(user.name)
        if winner and isinstance(user, UserKernel) and not user.renders(winner.config, winner.kernel):
            del winners[user.name]  # it has been edited since
    ranged = [
        (workload_from_dict(entry.workload), entry)
        for entry in sorted(tuned, key=lambda entry: entry.preference)
        if entry.kernel.ranges and entry.workload["op"] in OPERATORS
    ]

    def serving(workload: Workload | Template) -> Iterator[Entry]:
        """The best first. A winner at full precision serves a TF32 or split layer too."""
        for wanted in (workload, at_precision(workload, None)):
            if wanted.name in winners:
                yield winners[wanted.name]
            if isinstance(wanted, Workload):
                yield from (entry for wider, entry in ranged if wider.serves(wanted))

    def default(workload: Workload | Template, task: Task) -> Entry:
        tunable = tunable_of(workload, leading.target)
        return entries.get(tunable.name) or Entry.untuned(tunable, task.layers, leading.latest.device)

    entries, claims = dict(winners), []
    for task in tasks:
        pieces: Sequence[Workload | Template]
        pieces = task.workload.pieces() if isinstance(task.workload, Workload) else [task.workload]
        chosen = [next(serving(piece), None) or default(piece, task) for piece in pieces]
        if isinstance(pieces[0], Workload) and len({family(entry.workload) for entry in chosen}) > 1:
            # A layer is found by one list of sizes, so all its kernels have to take the same ones.
            own = family(pieces[0].to_dict())
            chosen = [
                next((entry for entry in serving(piece) if family(entry.workload) == own), None) or default(piece, task)
                for piece in pieces
            ]
        entries |= {entry.name: entry for entry in chosen}
        claims += [(name, entry.workload) for name in task.layers for entry in chosen]
    return list(entries.values()), claims


def _not_wrong(entry: Entry, catalog: Catalog) -> Entry | None:
    """Itself, or what takes its place if the records hold it as wrong on the export's GPU."""
    if entry.workload["op"] not in OPERATORS:  # a user's winner has passed, and nothing can replace a user's default
        own = to_json(entry.workload), config_key(entry.config), hashed_part(entry.template)
        is_wrong = any((row.workload, row.config, hashed_part(row.template)) == own for row in catalog.wrong)
        return None if is_wrong and entry.evidence == DEFAULT else entry
    operator = BuiltInKernel(workload_from_dict(entry.workload), catalog.target)
    first = catalog.find(operator)
    assert first is not None
    if not (fault := catalog.recorded_fault(operator, first)):
        return entry
    for match in catalog.successors(operator, first):
        if not catalog.recorded_fault(operator, match):
            log.warning(
                "%s gets the config %s, as its first choice is wrong: %s.", entry.layers[0], match.config, fault
            )
            return Entry.untuned(operator, entry.layers, entry.device, match.config)
    raise Error(f"the records hold every kernel for {entry.layers[0]} as wrong: {fault}. {REPORT}")


def _with_probes(entry: Entry, plan: Plan | None) -> Entry:
    """A user's kernel gets none: its reference is not in the records."""
    probes = []
    if entry.workload["op"] in OPERATORS:
        probes = operator_probes(BuiltInKernel(workload_from_dict(entry.workload), entry.target), entry.config)
    elif plan and entry.name in plan.signatures:
        probes = generated_probes(entry.kernel, plan.signatures[entry.name])
    return replace(entry, probes=[probe.thinned() for probe in probes])


def _report(entries: Sequence[Entry], chosen: Sequence[Series], measured_only: bool) -> None:
    estimated = [entry.layers[0] for entry in entries if entry.evidence == ESTIMATED]
    if estimated and measured_only:
        raise InputError(
            f"only measured kernels were asked for, but {len(estimated)} are estimated: {', '.join(estimated[:5])}"
        )
    unchecked = [entry.layers[0] for entry in entries if entry.check.startswith(UNCHECKED)]
    if checked := len(estimated) - len(unchecked):
        log.warning(
            "%d of %d kernels are estimated: compiled, and checked on the CPU, but never run on a GPU.",
            checked,
            len(entries),
        )
    if unchecked:
        log.warning("Unchecked, as only a GPU can run them: %s.", ", ".join(unchecked))
    if defaults := sum(entry.evidence == DEFAULT for entry in entries):
        log.warning("%d of %d kernels are untuned defaults, which have not been run.", defaults, len(entries))
    exported = [entry.workload for entry in entries]
    if missing := [series.name for series in chosen if series.workload not in exported]:
        log.warning("Left out, with no working kernel: %s. --for adds a network's default kernels.", ", ".join(missing))


def _built(entry: Entry, leading: Series) -> Entry:
    """Debugging information lists this machine's folders. That of lines can go, as it changes no instruction."""
    name, flags = [*entry.layers, entry.name][0], entry.kernel.flags
    if naming := [flag for flag in flags if NAMING_FLAG.match(flag)]:
        raise InputError(
            f"{name} was tuned with {naming[0]}, which would put this machine's folders in the export; tune without"
        )
    flags = tuple(flag for flag in flags if flag not in ("-lineinfo", "--generate-line-info"))
    try:
        binary = nvrtc.build(replace(entry.kernel, flags=flags), leading.target)
        cubin = binary.cubin
        for path in map(os.fsencode, nvrtc.header_folders()):  # the asserts in CUDA's headers name their files
            cubin = cubin.replace(path, b"/" * len(path))
        return replace(entry, kernel=binary.linked(entry.kernel), cubin=cubin)
    except TrialError as error:
        raise Error(f"the kernel of {name} does not build for {leading.target.name}: {error}") from error
