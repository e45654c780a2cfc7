"""The folder of compiled files, named by a hash of all that went into them, and checked whenever they are read."""

import contextlib
import ctypes
import errno
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from gputune.core.digest import digest_of
from gputune.core.errors import Error, InputError

DEFAULT_LIMIT_MB = 2048
IN_USE_SECONDS = 600  # another process may be about to load a file that is newer than this
SEAL_BYTES = 32


class CompileError(Error):
    """The host compiler refused a source."""


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    folder = Path(os.environ.get("GPUTUNE_CACHE") or Path(home, "gputune")).absolute()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # it holds users' own sources
    except OSError as error:
        raise _unwritable(folder, error) from error
    with contextlib.suppress(OSError):
        if not os.environ.get("GPUTUNE_CACHE") and folder.stat().st_mode & 0o077:
            folder.chmod(0o700)
    return folder


def cache_path(suffix: str, *ingredients: object) -> Path:
    return cache_folder() / f"{digest_of(ingredients, 32)}{suffix}"


def read_cached(path: Path) -> bytes | None:
    """Also marks the file as just used."""
    with contextlib.suppress(OSError):
        os.utime(path)
    with contextlib.suppress(OSError):
        return path.read_bytes()
    return None


def read_sealed(path: Path) -> bytes | None:
    """What `write_sealed` wrote, or None if the file is missing or damaged."""
    stored = read_cached(path) or b""
    data = stored[:-SEAL_BYTES]
    return data if stored[-SEAL_BYTES:] == _seal(path, data) else None


def write_sealed(path: Path, data: bytes) -> None:
    """With a checksum at the end, where a shared library's loader does not look."""
    write_cached(path, data + _seal(path, data))


def _seal(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def write_cached(path: Path, data: bytes) -> None:
    """Atomic, but not synced: readers notice what a crash leaves."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            new = Path(folder, path.name)
            new.write_bytes(data)
            new.replace(path)
    except OSError as error:
        raise _unwritable(path.parent, error) from error
    # Long runs and a cluster's workers keep to the limit too. Names are hashes, so this is one write in 256.
    if path.name.startswith("00"):
        trim_cache()


def _unwritable(folder: Path, error: OSError) -> Error:
    return Error(f"cannot write to the compile cache {folder}: {error.strerror}; GPUTUNE_CACHE can name another folder")


def trim_cache() -> None:
    """Delete the least recently used files past the size limit."""
    limit = os.environ.get("GPUTUNE_CACHE_MB", str(DEFAULT_LIMIT_MB))
    if not limit.isdecimal():
        raise InputError(f"GPUTUNE_CACHE_MB must be a whole number of megabytes, not {limit!r}")
    files = []
    # Only hashed names: the folder may be one that holds other things too.
    for path in cache_folder().glob("[0-9a-f]" * 32 + ".*"):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            files.append((status.st_mtime, status.st_size, path))
    excess = sum(size for _, size, _ in files) - int(limit) * 10**6
    for used, size, path in sorted(files):
        if excess <= 0 or used > time.time() - IN_USE_SECONDS:
            break
        with contextlib.suppress(OSError):
            path.unlink()
        excess -= size


def find_compiler(variable: str, names: Sequence[str]) -> list[str] | None:
    """The command in the environment variable, or else the first of `names` that is installed."""
    chosen = shlex.split(os.environ.get(variable, ""))
    for name, *options in [chosen] if chosen else [[name] for name in names]:
        if path := shutil.which(name):
            return [path, *options]
    return None


def load_library(command: Sequence[str], source: str, suffix: str, *headers: str) -> ctypes.CDLL:
    """A shared library of `source`, built on first use. `headers` are the texts of the files that it includes."""
    path = cache_path(".so", command, Path(command[0]).stat().st_mtime, os.uname().machine, source, headers)
    if read_sealed(path) is None:
        write_sealed(path, _compile(command, source, suffix, path.parent))
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        if read_sealed(path) is None:
            raise Error(f"{path} was changed or deleted as it was being loaded; run again") from error
        raise CompileError(f"the library that {command[0]} built does not load: {error}") from error


def _compile(command: Sequence[str], source: str, suffix: str, inside: Path) -> bytes:
    try:
        with tempfile.TemporaryDirectory(dir=inside) as folder:
            text, library = Path(folder, f"source{suffix}"), Path(folder, "library.so")
            text.write_text(source, encoding="utf-8")
            arguments = [*command, "-shared", "-fPIC", text.name, "-o", library.name]
            settings = os.environ | {"LC_ALL": "C", "TMPDIR": folder}
            done = subprocess.run(
                arguments, cwd=folder, env=settings, capture_output=True, text=True, errors="replace", check=False
            )
            if not done.returncode:
                return library.read_bytes()
    except OSError as error:
        raise _unwritable(inside, error) from error
    # A full disk is no fault of the source.
    for code in (errno.ENOSPC, errno.EDQUOT):
        if os.strerror(code) in done.stderr:
            raise _unwritable(inside, OSError(code, os.strerror(code)))
    errors = [line for line in done.stderr.splitlines() if "error" in line]
    raise CompileError(f"{command[0]} failed: " + ("\n".join(errors[:5]) or done.stderr[-500:]))
