"""Paths given by users, and files that are whole at every moment."""

import contextlib
import os
import stat
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from gputune.core.errors import InputError

ACL = "system.posix_acl_access"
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


def replace_file(path: Path, data: bytes, temporary: Path | None = None, like: Path | None = None) -> None:
    """Swap in new contents atomically and durably, for the same readers or for those of `like`."""
    temporary = temporary or path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.unlink(missing_ok=True)
        with open_like(temporary, "xb", like or path) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)


def open_like(path: Path, mode: str, model: Path, buffering: int = -1) -> IO[bytes]:
    """A file that is at no moment open to more people than `model` is, if that exists."""

    def opener(name: str, flags: int) -> int:
        descriptor = os.open(name, flags, 0o600)
        with contextlib.suppress(OSError):  # it is another writer's, or the file system has no modes
            copy_access(model, path)
        return descriptor

    return open(path, mode, buffering, opener=opener if model.exists() else None)


def most_private(paths: Iterable[Path]) -> Path:
    """The first of those with the fewest readers. A group is fewer than everybody else."""
    return min(paths, key=lambda path: ((mode := path.stat().st_mode) & stat.S_IROTH, mode & stat.S_IRGRP))


def copy_access(model: Path, path: Path) -> None:
    """Its group, access list and mode. A mode alone would open the file to another group."""
    status = model.stat()
    mode = stat.S_IMODE(status.st_mode)
    with contextlib.suppress(OSError):  # the file system may have no such lists
        if ACL in os.listxattr(model):
            os.setxattr(path, ACL, os.getxattr(model, ACL))
        else:
            os.removexattr(path, ACL)
    try:
        if path.stat().st_gid != status.st_gid:
            os.chown(path, -1, status.st_gid)
    except OSError:  # we are no member, so our own group counts as others
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    path.chmod(mode)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
