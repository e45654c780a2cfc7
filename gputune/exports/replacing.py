"""Puts a folder of files in another's place at once, and keeps whatever an export did not write as it stands."""

import contextlib
import ctypes
import hashlib
import itertools
import json
import logging
import os
import re
import shutil
import stat
import uuid
from collections.abc import Mapping
from pathlib import Path

from gputune.core.errors import Error, InputError
from gputune.core.files import copy_access, replace_file, sync_folder

MANIFEST = "manifest.json"
PROBES = "checks.json"
CHECKSUMS = "SHA256SUMS"  # as `sha256sum --check` reads it. Who edits an export has to write it anew
WRITTEN = "written.json"  # so this says what the files were


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Readers see the old export or the new one, and never a mixture."""
    files = {**files, WRITTEN: _listing({name: _mark(data) for name, data in files.items()})}
    sums = "".join(f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in sorted(files.items()))
    staging = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}")
    try:
        require_replaceable(folder)
        staging.mkdir(0o700 if folder.exists() else 0o777, parents=True)
        try:
            for name, data in {**files, CHECKSUMS: sums.encode()}.items():
                replace_file(staging / name, data)
            if folder.exists():
                copy_access(folder, staging)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        try:
            _exchange(staging, folder)
        finally:
            _retire(staging, folder, files)
        sync_folder(folder.parent)
    except OSError as error:
        raise Error(f"cannot write the export {folder}: {error.strerror}") from error


def require_replaceable(folder: Path) -> None:
    """Only an empty folder, or an earlier export with nothing added, may be replaced."""
    if not os.path.exists(folder):  # noqa: PTH110 (Path.exists raises for a folder that cannot be entered)
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file; an export needs a folder")
    if Path.cwd().is_relative_to(folder):
        raise InputError(f"{folder} is the current folder, and an export replaces its folder; choose another")
    listed = checksums(folder) if (folder / CHECKSUMS).is_file() else {}
    ours = {CHECKSUMS, *listed} if MANIFEST in listed else set()
    if foreign := sorted(path.name for path in folder.iterdir() if path.name not in ours or not path.is_file()):
        raise InputError(
            f"{folder} holds {foreign[0]}, which is not part of an export and would be lost; choose another folder"
        )


def checksums(folder: Path) -> dict[str, str]:
    lines = (folder / CHECKSUMS).read_text(encoding="utf-8", errors="replace").splitlines()
    return {line[66:]: line[:64] for line in lines if line}


def _mark(data: bytes) -> str:
    """No SHA-256, which a search and replace of a checksum would change too."""
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def _listing(marks: Mapping[str, str]) -> bytes:
    return json.dumps(marks, indent=1, sort_keys=True).encode() + b"\n"


def _retire(old: Path, folder: Path, new: Mapping[str, bytes]) -> None:
    """Deletes what is known to be an export's own. The rest gets a name beside the folder."""
    if not old.exists():
        return
    with contextlib.suppress(PermissionError):
        old.chmod(old.stat().st_mode | stat.S_IRWXU)
    marks: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        marks = dict(json.loads((old / WRITTEN).read_bytes()))
    for path in [path for path in old.iterdir() if path.is_file() and not path.is_symlink()]:
        data = path.read_bytes()
        is_list = re.fullmatch(rb"(\w{64} [ *].+\n)*", data) if path.name == CHECKSUMS else data == _listing(marks)
        if is_list or data == new.get(path.name) or _mark(data) == marks.get(path.name):
            path.unlink()
    if not (kept := sorted(path.name for path in old.iterdir())):
        old.rmdir()
        return
    places = (folder.with_name(f"{folder.name}.edited-{number}") for number in itertools.count(1))
    saved = old.rename(next(place for place in places if not os.path.lexists(place)))
    cause = "Edited since the last export" if marks else "Perhaps edited, as the last export does not say what it wrote"
    logging.getLogger("gputune").warning("%s, and saved in %s: %s.", cause, saved, ", ".join(kept))


def _exchange(new: Path, old: Path) -> None:
    if not old.exists():
        new.rename(old)
        return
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
