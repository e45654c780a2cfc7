"""The folder of compiled files, named by a hash of all that went into them."""

import contextlib
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from gputune.core.errors import Error, InputError
from gputune.core.files import replace_file

DEFAULT_LIMIT_MB = 2048
IN_USE_SECONDS = 600  # another process may be about to load a file that is newer than this


class CompileError(Error):
    """The host compiler refused a source."""


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    folder = Path(os.environ.get("GPUTUNE_CACHE") or Path(home, "gputune")).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from error
    return folder


def cache_path(suffix: str, *ingredients: object) -> Path:
    return cache_folder() / f"{hashlib.sha256(repr(ingredients).encode()).hexdigest()[:32]}{suffix}"


def is_cached(path: Path) -> bool:
    """Also marks the file as just used."""
    with contextlib.suppress(OSError):
        os.utime(path)
    return path.exists()


def write_cached(path: Path, data: bytes) -> None:
    try:
        replace_file(path, data)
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


def build_library(command: Sequence[str], source: str, suffix: str, *headers: str) -> Path:
    """A shared library of `source`, built on first use. `headers` are the texts of the files that it includes."""
    path = cache_path(".so", command, Path(command[0]).stat().st_mtime, os.uname().machine, source, headers)
    if is_cached(path):
        return path
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            text, library = Path(folder, f"source{suffix}"), Path(folder, "library.so")
            text.write_text(source, encoding="utf-8")
            arguments = [*command, "-shared", "-fPIC", text.name, "-o", library.name]
            done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "error" in line]
                raise CompileError(f"{command[0]} failed: " + ("\n".join(errors[:5]) or done.stderr[-500:]))
            library.replace(path)
    except OSError as error:
        raise _unwritable(path.parent, error) from error
    return path
