"""The export folder's format: its files, and reading them back against their checksums."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from gputune.core.errors import InputError
from gputune.core.kernel import Kernel
from gputune.core.space import config_from_key, config_key
from gputune.core.target import Target
from gputune.exports.migration import migrated
from gputune.exports.model_files import PLAN, read_plan
from gputune.exports.replacing import MANIFEST, PROBES, checksums
from gputune.library.checks.probe import Probe
from gputune.library.entry import Entry
from gputune.plan.plan import Plan

FORMAT = 3
TIMES = ("seconds", "vendor_seconds", "stock_seconds")


class Export(NamedTuple):
    entries: list[Entry]
    plan: Plan | None  # of its model


def kernel_files(
    entries: Sequence[Entry], device: str, target: Target, compiler: str, has_model: bool = False
) -> dict[str, bytes]:
    """The manifest, the sources, the cubins and their probes."""
    files, kernels = {}, []
    for entry in entries:
        assert entry.cubin is not None
        name, kernel = entry.name, entry.kernel.to_dict()
        files[f"{name}.cu"], files[f"{name}.cubin"] = kernel.pop("source").encode(), entry.cubin
        described = ("layers", "shared_layers", "workload", "evidence", *TIMES, "check", "config", "template")
        kernels.append(
            {"name": name}
            | {key: getattr(entry, key) for key in described}
            | {"source": f"{name}.cu", "cubin": f"{name}.cubin"}
            | kernel
        )
    manifest = {"format": FORMAT, "target": target.name, "arch": target.arch, "device": device, "compiler": compiler}
    files[PROBES] = json.dumps({e.name: [probe.to_dict() for probe in e.probes] for e in entries}).encode() + b"\n"
    if has_model:
        manifest["model"] = PLAN
    return files | {
        MANIFEST: json.dumps(manifest | {"hardware": asdict(target), "kernels": kernels}, indent=1).encode() + b"\n"
    }


def read_folder(folder: Path) -> Export:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise InputError(
                f"{folder} has export format {manifest['format']}, newer than this gputune's {FORMAT}; upgrade gputune"
            )
        files = migrated(_verified_files(folder))
        manifest = json.loads(files[MANIFEST])
        probes = json.loads(files[PROBES])
        entries = [_entry(manifest, kernel, files, probes.get(kernel["name"], ())) for kernel in manifest["kernels"]]
        if "model" not in manifest:
            return Export(entries, None)
        return Export(entries, read_plan(files, {entry.name: entry.kernel for entry in entries}))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{folder} is not a whole export: {error.filename}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"the export {folder} is damaged, or its checksum list is: {error!r}") from error


def _verified_files(folder: Path) -> dict[str, bytes]:
    files = {}
    for name, digest in checksums(folder).items():
        if Path(name).name != name:
            raise InputError(f"the export {folder} lists a file outside itself: {name!r}")
        files[name] = (folder / name).read_bytes()
        if hashlib.sha256(files[name]).hexdigest() != digest:
            raise InputError(
                f"{folder / name} does not match its checksum: the export was damaged or edited; export it again"
            )
    return files


def _entry(
    manifest: Mapping[str, Any], kernel: Mapping[str, Any], files: Mapping[str, bytes], probes: Sequence[Any]
) -> Entry:
    return Entry(
        device=manifest["device"],
        target=Target(**manifest["hardware"]),
        config=config_from_key(config_key(kernel["config"])),
        kernel=Kernel.from_dict({**kernel, "source": files[kernel["source"]].decode()}),
        cubin=files[kernel["cubin"]],
        probes=list(map(Probe.from_dict, probes)),
        **{key: kernel[key] for key in ("workload", "layers", "evidence", "template", "check", *TIMES)},
    )
