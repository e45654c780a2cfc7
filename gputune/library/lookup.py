"""Which kernel a workload gets on a device."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gputune.core.errors import Error, InputError
from gputune.core.kernel import Kernel, launch_problem
from gputune.core.ranges import Range
from gputune.core.space import Config, Space, config_key
from gputune.core.target import Target
from gputune.core.trial import CUSTOM, DEFAULT, MEASURED
from gputune.core.versions import hashed_part
from gputune.core.workload import Workload
from gputune.library.checks.recorded import WrongRow
from gputune.library.entry import Entry
from gputune.store.record import to_json
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.ops import OPERATORS, workload_from_dict
from gputune.templates.tunable import Tunable
from gputune.templates.user import Template, UserKernel
from gputune.tuner.task import at_precision


@dataclass(frozen=True, kw_only=True)
class Match:
    """What a lookup found. Only an exact match has a time."""

    found: str  # "exact", "range", "nearest", "other_device" or "default"
    config: Config
    evidence: str | None = None  # None where the config is borrowed, and nothing is known of it here
    seconds: float | None = None
    vendor_seconds: float | None = None
    stock_seconds: float | None = None  # the vendor's time with PyTorch's default settings
    origin: str = ""  # the layer and the device that the config comes from
    template_changed: bool = False  # since it was tuned; the stored source runs, so the evidence still holds
    serves: Workload | None = None  # where the kernel reads its sizes at launch, the ranges that it is for
    _kernel: Kernel = field(repr=False)
    _cubin: bytes | None = field(default=None, repr=False)
    _entry: Entry | None = field(default=None, repr=False, compare=False)  # where the kernel is a stored one

    @property
    def _is_tuned(self) -> bool:
        return self.found in ("exact", "range")


_UNTIMED: dict[str, Any] = dict.fromkeys(("seconds", "vendor_seconds", "stock_seconds"))


class Stored(Template):
    """A user's kernel as the files hold it, without its reference."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._kernels = {config_key(entry.config): entry.kernel for entry in reversed(entries)}
        self.name, self.default, self.version = entries[0].name, entries[0].config, entries[0].template
        self.space = Space.from_configs(entry.config for entry in entries)

    def render(self, config: Config) -> Kernel:
        return self._kernels[config_key(config)]


class Catalog:
    """`device` is None offline, where every record for the target counts as this device's."""

    def __init__(
        self,
        entries: Sequence[Entry],
        device: str | None,
        target: Target,
        wrong: Sequence[WrongRow] = (),
    ) -> None:
        self.wrong = wrong
        self._wrong: dict[tuple[str, str], list[WrongRow]] = {}
        for row in wrong:
            self._wrong.setdefault((row.workload, row.config), []).append(row)
        self.device = device
        self.target = target
        # Measured ones first; then in the order of the sources.
        self.entries = sorted(entries, key=lambda entry: entry.evidence != MEASURED)
        self._by_workload: dict[str, list[Entry]] = {}
        for entry in self.entries:
            self._by_workload.setdefault(to_json(entry.workload), []).append(entry)
        self._ranged: dict[Workload, None] = {}  # the workloads whose kernels serve several sizes
        self._stored_templates: dict[str, Template] = {}
        self._of_range = functools.cache(self._range_match)
        self.add_ranges(
            workload_from_dict(e.workload) for e in self.entries if e.kernel.ranges and e.workload["op"] in OPERATORS
        )

    def add_ranges(self, pieces: Iterable[Workload]) -> None:
        """Sizes within them get their kernels from now on, even if those are not tuned."""
        self._ranged = self._ranged | dict.fromkeys(pieces)  # a new dict, as other threads may be reading

    def find(self, tunable: Tunable, exact_first: bool = False, built_only: bool = False) -> Match | None:
        """With `built_only`, None unless an export has a cubin for this GPU."""
        workload = tunable.workload if isinstance(tunable, BuiltInKernel) else None
        matches = [
            match
            for piece in self._ranged
            if workload and piece.serves(workload) and (match := self._of_range(piece, exact_first, built_only))
        ]
        if matches and to_json(tunable.identity) not in self._by_workload:
            own = None  # a kernel for many sizes comes before any that would be compiled for this one
        elif (own := self._find_own(tunable, exact_first, built_only)) and own.found == "exact":
            return own
        if own and own.found == "other_device":
            matches.append(own)
        return max(matches, key=lambda match: (match._is_tuned, match.evidence == MEASURED, match is own), default=own)

    def named(self, name: str) -> Template:
        """A user's kernel, as the files hold it."""
        own = [entry for entry in self.entries if entry.workload["op"] == CUSTOM]
        found = [e for e in own if e.name == name] or [e for e in own if name in (*e.layers, *e.shared_layers)]
        if len(names := sorted({entry.name for entry in found})) != 1:
            listed = ", ".join(names or sorted({entry.name for entry in own})) or "none"
            raise InputError(
                f"{name!r} names {len(names)} kernels of your own in the loaded files, which have: {listed}"
            )
        if self.device is None and not (found := [entry for entry in found if entry.cubin]):
            raise InputError(
                f"offline, {name!r} would run as a program on this machine, which a source from a records file never "
                "does; pass the SourceKernel or the Template itself, or load an export that you trust"
            )
        first = max(found, key=lambda entry: entry.target.name == self.target.name)
        alike = [entry for entry in found if hashed_part(entry.template) == hashed_part(first.template)]
        return self._stored_templates.setdefault(names[0], Stored([first, *alike]))

    def given(self, name: str, kernel: Kernel) -> Match:
        """As the files hold that very kernel, and with a cubin for this GPU if they can."""
        if problem := launch_problem(kernel, self.target):
            raise Error(f"the model's kernel {name} cannot run on {self.target.name}: {problem}")
        same = [
            entry
            for entry in self.entries
            if (entry.kernel.source, entry.kernel.buffers) == (kernel.source, kernel.buffers)
        ]
        if (entry := max(same, key=lambda entry: self._cubin(entry) is not None, default=None)) is None:
            return Match(found="default", config={}, _kernel=kernel)
        return replace(self._stored(entry, None), _kernel=kernel)

    def successors(self, tunable: Tunable, first: Match, built_only: bool = False) -> Iterator[Match]:
        """The match, and then what takes its place, each kernel once. None is made before it is needed."""

        def rendered(found: str, config: Config) -> Match:
            return Match(found=found, config=config, origin=first.origin, _kernel=tunable.render(config))

        def every() -> Iterator[Match]:
            yield first
            built_in = tunable if isinstance(tunable, BuiltInKernel) else None
            for config in first._entry.runners_up if first._entry and not built_only else ():
                if built_in.problem(config) is None if built_in else config in tunable.space():
                    yield rendered(first.found, config)
            yield from (self._stored(e, tunable) for e in self._own(tunable, built_only) if self._runs_here(e, tunable))
            if not built_only:
                yield replace(rendered("default", tunable.default()), evidence=DEFAULT, origin="")
            if built_in and not built_only:
                yield replace(rendered("default", built_in.plainest()), evidence=DEFAULT, origin="")

        seen: list[Kernel] = []
        for match in every():
            if match._kernel not in seen:
                seen.append(match._kernel)
                yield replace(match, serves=first.serves)

    def recorded_fault(self, tunable: Tunable, match: Match) -> str | None:
        """What the records hold against that kernel on this device.

        On a GPU, what the CPU found counts only for a user's kernel that has no reference to be checked against.
        """
        unchecked = isinstance(tunable, UserKernel) and not tunable.has_reference and match.evidence != MEASURED
        devices = (self.device, self.target.name) if unchecked else (self.device,)
        for row in self._wrong.get((to_json(tunable.identity), config_key(match.config)), ()):
            is_current = not match.template_changed and tunable.is_unchanged(row.template, match.config)
            is_same = is_current or (match._entry and match._entry.template == row.template)
            if is_same and (self.device is None or row.device in devices):
                return f"when it was tuned, {row.message}"
        return None

    def pieces(self, workload: Workload) -> list[Workload]:
        """Its own, where one that lies across the edge between two loaded ranges is cut there."""
        if not workload.ranges:
            return [workload]
        name, found = next(iter(workload.ranges)), []
        edges = sorted({other.ranges[name].high for other in self._ranged if name in other.ranges})
        for piece in workload.pieces():
            low, high = piece.ranges[name].low, piece.ranges[name].high
            ends = itertools.pairwise([low - 1, *(edge for edge in edges if low <= edge < high), high])
            parts = [piece.within({name: Range(before + 1, end)}) for before, end in ends]
            found += parts if not self._covers(piece) and all(map(self._covers, parts)) else [piece]
        return found

    def _covers(self, workload: Workload) -> bool:
        return any(other.serves(workload) for other in self._ranged)

    def _range_match(self, piece: Workload, exact_first: bool, built_only: bool) -> Match | None:
        match = self._find_own(BuiltInKernel(piece, self.target), exact_first, built_only)
        return match and replace(
            match, found="range" if match.found == "exact" else match.found, serves=piece, **_UNTIMED
        )

    def _own(self, tunable: Tunable, built_only: bool) -> list[Entry]:
        entries = self._by_workload.get(to_json(tunable.identity), [])
        entries = [e for e in entries if not built_only or self._cubin(e)]
        if isinstance(tunable, UserKernel):  # an edited kernel is another kernel
            entries = [e for e in entries if tunable.renders(e.config, e.kernel)]
        return entries

    def _find_own(self, tunable: Tunable, exact_first: bool, built_only: bool) -> Match | None:
        entries = self._own(tunable, built_only)
        tuned = [e for e in entries if e.evidence != DEFAULT and self._runs_here(e, tunable)]
        # A measurement on another board with the same chip beats an estimate.
        same_chip = [e for e in tuned if e.target.name == self.target.name]
        same_chip.sort(
            key=lambda e: (exact_first and not self._is_ours(e), e.evidence != MEASURED, not self._is_ours(e))
        )
        if same_chip:
            return self._stored(same_chip[0], tunable)
        if not built_only and isinstance(tunable, BuiltInKernel) and (nearest := self._nearest(tunable)):
            return nearest
        if tuned:
            return self._stored(min(tuned, key=lambda e: abs(e.target.capability - self.target.capability)), tunable)
        if exported := [e for e in entries if e.evidence == DEFAULT and self._runs_here(e, tunable)]:
            return self._stored(max(exported, key=lambda e: self._cubin(e) is not None), tunable)
        if built_only:
            return None
        config = tunable.default()
        return Match(found="default", config=config, evidence=DEFAULT, _kernel=tunable.render(config))

    def alike(self, workload: Workload) -> list[Workload]:
        """The loaded workloads that differ from it only in their sizes and their precision."""
        return self._families.get(_family(workload), [])

    @functools.cached_property
    def _families(self) -> dict[Workload, list[Workload]]:
        families: dict[Workload, list[Workload]] = {}
        for workload in (workload_from_dict(e.workload) for e in self.entries if e.workload["op"] in OPERATORS):
            families.setdefault(_family(workload), []).append(workload)
        return families

    def _is_ours(self, entry: Entry) -> bool:
        if self.device is not None and entry.evidence == MEASURED:
            return entry.device == self.device
        return entry.target.name == self.target.name

    def _cubin(self, entry: Entry) -> bytes | None:
        """Machine code runs on later GPUs of the same major version."""
        built, ours = entry.target.capability, self.target.capability
        return entry.cubin if built // 10 == ours // 10 and built <= ours else None

    def _runs_here(self, entry: Entry, tunable: Tunable) -> bool:
        if launch_problem(entry.kernel, self.target):
            return False
        # Source for a newer GPU may use instructions that this one lacks.
        newer = entry.target.capability > self.target.capability
        if not isinstance(tunable, BuiltInKernel):
            return not newer
        # And a variant that is only for an older one may run here slowly.
        suits = entry.target.capability == self.target.capability or entry.config["variant"] in tunable.variants
        return suits and (not newer or tunable.problem(entry.config) is None)

    def _stored(self, entry: Entry, tunable: Tunable | None) -> Match:
        exact = self._is_ours(entry) and entry.evidence != DEFAULT
        return Match(
            found="exact" if exact else "default" if entry.evidence == DEFAULT else "other_device",
            config=dict(entry.config),
            evidence=entry.evidence if exact or entry.evidence == DEFAULT else None,
            seconds=entry.seconds if exact else None,
            vendor_seconds=entry.vendor_seconds if exact else None,
            stock_seconds=entry.stock_seconds if exact else None,
            origin=f"{[*entry.layers, entry.name][0]} on {entry.device}",
            template_changed=tunable is not None and not tunable.is_unchanged(entry.template, entry.config),
            _kernel=entry.kernel,
            _cubin=self._cubin(entry),
            _entry=entry,
        )

    def _nearest(self, operator: BuiltInKernel) -> Match | None:
        """The most similar tuned shape's config, among those that are valid and look about as fast as the default."""
        alike = [
            entry
            for entry in self.entries
            if entry.evidence != DEFAULT
            and entry.target.name == self.target.name
            and all(
                entry.workload.get(key) == operator.identity.get(key) for key in ("op", "dtype", "precision", "layout")
            )
        ]
        default = operator.estimate(operator.default()) if alike else 0
        for entry in sorted(alike, key=lambda entry: _distance(operator, entry)):
            if operator.problem(entry.config) is None and operator.estimate(entry.config) <= 1.25 * default:
                origin = f"{entry.layers[0]} on {entry.device}"
                return Match(
                    found="nearest", config=dict(entry.config), origin=origin, _kernel=operator.render(entry.config)
                )
        return None


def _family(workload: Workload) -> Workload:
    return at_precision(workload.with_sizes(workload.least_sizes()), None)


def _distance(operator: BuiltInKernel, entry: Entry) -> float:
    pairs = zip(operator.workload.sizes(), workload_from_dict(entry.workload).sizes(), strict=True)
    return sum(abs(math.log(a / b)) for a, b in pairs)
