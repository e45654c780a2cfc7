"""One writer at a time for a record file, also on a network folder whose locks do not reach other machines."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, SoftFileLock, Timeout

from gputune.core.errors import Error
from gputune.core.files import copy_access

LOCK_SECONDS = 300


@contextmanager
def writing(records: Path) -> Iterator[Callable[[], None]]:
    """The system's lock ends with its process. The marker needs no lock, only that two cannot create one file.

    It gives what to call before a step that would undo another writer's work.
    """
    mode: dict[str, Any] = {"mode": stat.S_IMODE(records.stat().st_mode) | stat.S_IWUSR} if records.exists() else {}
    locked, path = Path(f"{records}.lock"), Path(f"{records}.writer")
    marker = SoftFileLock(path, LOCK_SECONDS, **mode)

    def require_ours() -> None:
        if _identity(path) != ours:
            raise Error(f"cannot write records {records}: another run took over, as this one stood still for too long")

    try:
        with ExitStack() as held:
            try:
                held.enter_context(FileLock(locked, LOCK_SECONDS, **mode))
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS):
                    raise
            found = _identity(path)
            try:
                marker.acquire()
            except Timeout:
                if _identity(path) == found:  # a write takes seconds, so its run was killed on another machine
                    path.unlink(missing_ok=True)
                marker.acquire()
            try:
                ours = _identity(path)
                for each in (locked, path):
                    with suppress(OSError):  # there are no records yet, or it is another writer's
                        copy_access(records, each)
                        each.chmod(each.stat().st_mode | stat.S_IWUSR)
                yield require_ours
            finally:
                marker.release()
    except Timeout as error:
        raise Error(f"another process has held {error.lock_file} for {LOCK_SECONDS} s") from error


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns
