"""Paths given by users, and files that are whole at every moment."""

import os
import stat
import uuid
from pathlib import Path

from gputune.core.errors import InputError

PathLike = str | os.PathLike[str]


def user_path(name: str, value: object) -> Path:
    """The real location of `value`: replacing a symbolic link would leave its target behind."""
    return typed_path(name, value, resolve=True)


def typed_path(name: str, value: object, resolve: bool = False) -> Path:
    """`value` with ~ expanded, and otherwise as the user would know it in a message."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise InputError(f"{name} must be a path, not {value!r}")
    try:
        path = Path(value).expanduser()
        return path.resolve() if resolve else path
    except (RuntimeError, OSError) as error:  # an unknown ~user, or a loop of links
        raise InputError(f"{name} {os.fspath(value)!r} leads nowhere: {error}") from error


def replace_file(path: Path, data: bytes, temporary: Path | None = None) -> None:
    """Swap in new contents atomically and durably, keeping the file's mode."""
    temporary = temporary or path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            temporary.chmod(stat.S_IMODE(path.stat().st_mode))
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
