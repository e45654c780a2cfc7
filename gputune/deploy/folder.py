"""The export folder's format: writing it atomically, and reading it back against its checksums."""

import ctypes
import hashlib
import itertools
import json
import logging
import os
import shutil
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from gputune.core.errors import Error, InputError
from gputune.core.files import replace_file, sync_folder
from gputune.core.kernel import Kernel
from gputune.core.space import config_from_key, config_key
from gputune.core.target import Target
from gputune.deploy.checks.probe import Probe
from gputune.deploy.entry import Entry
from gputune.deploy.model_files import PLAN, read_plan
from gputune.graph.plan import Plan

FORMAT = 2
PLAIN_FORMAT = 1  # which earlier releases read: with no ranges, model, scalars, mangled names or further outputs
MANIFEST = "manifest.json"
PROBES = "checks.json"
TIMES = ("seconds", "vendor_seconds", "stock_seconds")
CHECKSUMS = "SHA256SUMS"  # as `sha256sum --check` reads it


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
    version = (
        FORMAT
        if has_model or any(k.ranges or k.symbols or not k.is_plain for k in (entry.kernel for entry in entries))
        else PLAIN_FORMAT
    )
    manifest = {"format": version, "target": target.name, "arch": target.arch, "device": device, "compiler": compiler}
    files[PROBES] = json.dumps({e.name: [probe.to_dict() for probe in e.probes] for e in entries}).encode() + b"\n"
    if has_model:
        manifest["model"] = PLAN
    return files | {
        MANIFEST: json.dumps(manifest | {"hardware": asdict(target), "kernels": kernels}, indent=1).encode() + b"\n"
    }


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Readers see the old export or the new one, and never a mixture."""
    sums = "".join(f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in sorted(files.items()))
    staging = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}")
    try:
        require_replaceable(folder)
        staging.mkdir(parents=True)
        for name, data in {**files, CHECKSUMS: sums.encode()}.items():
            replace_file(staging / name, data)
        if folder.exists():
            _save_edits(folder, files)
            shutil.copymode(folder, staging)
            _exchange(staging, folder)
        else:
            staging.rename(folder)
        sync_folder(folder.parent)
    except OSError as error:
        raise Error(f"cannot write the export {folder}: {error.strerror}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def require_replaceable(folder: Path) -> None:
    """Only an empty folder, or an earlier export with nothing added, may be replaced."""
    if not os.path.exists(folder):  # noqa: PTH110 (Path.exists raises for a folder that cannot be entered)
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file; an export needs a folder")
    if Path.cwd().is_relative_to(folder):
        raise InputError(f"{folder} is the current folder, and an export replaces its folder; choose another")
    listed = _checksums(folder) if (folder / CHECKSUMS).is_file() else {}
    ours = {CHECKSUMS, *listed} if MANIFEST in listed else set()
    if foreign := sorted(path.name for path in folder.iterdir() if path.name not in ours or not path.is_file()):
        raise InputError(
            f"{folder} holds {foreign[0]}, which is not part of an export and would be lost; choose another folder"
        )


def _save_edits(folder: Path, new: Mapping[str, bytes]) -> None:
    """Copies the files that were changed since the last export to a new folder beside it."""
    listed = _checksums(folder) if (folder / CHECKSUMS).is_file() else {}
    edited = [
        path
        for path in sorted(folder.iterdir())
        if path.name != CHECKSUMS
        and (data := path.read_bytes()) != new.get(path.name)
        and hashlib.sha256(data).hexdigest() != listed.get(path.name)
    ]
    if not edited:
        return
    places = (folder.with_name(f"{folder.name}.edited-{number}") for number in itertools.count(1))
    saved = next(place for place in places if not os.path.lexists(place))
    saved.mkdir(folder.stat().st_mode | 0o700)  # no more open than the export
    for path in edited:
        replace_file(saved / path.name, path.read_bytes())
    logging.getLogger("gputune").warning(
        "Edited since the last export, and saved in %s: %s.", saved, ", ".join(path.name for path in edited)
    )


def _exchange(new: Path, old: Path) -> None:
    here, swap = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename and rename(here, os.fsencode(new), here, os.fsencode(old), swap) == 0:
        return
    # Network file systems cannot swap, so there the folder is absent for an instant.
    aside = old.rename(new.with_name(new.name + ".old"))
    try:
        new.rename(old)
    except BaseException:
        aside.rename(old)
        raise
    aside.rename(new)


def read_folder(folder: Path) -> Export:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise InputError(
                f"{folder} has export format {manifest['format']}, newer than this gputune's {FORMAT}; upgrade gputune"
            )
        files = _verified_files(folder)
        manifest = json.loads(files[MANIFEST])
        probes = json.loads(files.get(PROBES, b"{}"))  # an older export lacks them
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


def _checksums(folder: Path) -> dict[str, str]:
    lines = (folder / CHECKSUMS).read_text(encoding="utf-8", errors="replace").splitlines()
    return {line[66:]: line[:64] for line in lines if line}


def _verified_files(folder: Path) -> dict[str, bytes]:
    files = {}
    for name, digest in _checksums(folder).items():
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
    kernel = {"stock_seconds": None, **kernel}  # an older export lacks it
    return Entry(
        device=manifest["device"],
        target=Target(**manifest["hardware"]),
        config=config_from_key(config_key(kernel["config"])),
        kernel=Kernel.from_dict({**kernel, "source": files[kernel["source"]].decode()}),
        cubin=files[kernel["cubin"]],
        probes=list(map(Probe.from_dict, probes)),
        **{key: kernel[key] for key in ("workload", "layers", "evidence", "template", "check", *TIMES)},
    )
