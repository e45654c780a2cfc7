"""A process that runs jobs, and can be killed when one faults or hangs."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from gputune.core.errors import Error, InputError
from gputune.core.trial import Failure, TrialError

T = TypeVar("T")

LONGEST_WAIT = 20 * 86400  # poll takes milliseconds in a C int
SETUP_SECONDS = 600.0  # for anything but a candidate kernel: imports, compiling, references

_parent: Connection | None = None  # set in a worker process


class WorkerKilled(TrialError):
    """By a signal from outside, so the job is probably not to blame."""


def allow(seconds: float) -> None:
    """Called by a job: its next step may take this long before the worker is killed."""
    if _parent is not None:
        _parent.send(("allow", seconds))


def ask_parent(question: Callable[..., T], *args: Any) -> T:
    """Called by a job: what a quick function returns in the process that started the worker."""
    if _parent is None:
        raise Error("only a worker has a parent to ask")
    _parent.send(("ask", (question, args)))
    answer: T = _parent.recv()
    return answer


def pack(job: Callable[..., Any], *args: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps((job, args)))
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(f"a template has to be sent to a worker process, and cannot be pickled: {error}") from error


class Worker:
    """Started afresh and never forked, as CUDA does not survive a fork. It does not import the caller's script."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        folders = [folder or str(Path.cwd()) for folder in sys.path] + [str(Path(__file__).parents[2])]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve({theirs.fileno()}, {os.getpid()})"],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(folders)},
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output is for results
                start_new_session=True,  # Ctrl-C is for the parent to act on
            )
        self._connection = Connection(ours.detach())
        self.jobs = 0

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, job: Callable[..., T], *args: Any) -> T:
        result: T = self.run(pack(job, *args))
        return result

    def run(self, packed: bytes) -> Any:
        self.jobs += 1
        limit = SETUP_SECONDS
        try:
            self._connection.send_bytes(packed)
            while self._connection.poll(min(limit, LONGEST_WAIT)):
                kind, value = self._connection.recv()
                if kind == "result":
                    return value
                if kind == "error":
                    raise value
                if kind == "ask":
                    self._connection.send(value[0](*value[1]))
                else:
                    limit = value
        except (EOFError, OSError):
            self.kill()
            status = self._process.returncode or 0
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            kind = WorkerKilled if -status in (signal.SIGKILL, signal.SIGTERM) else TrialError
            raise kind(Failure.FAULT, f"the worker process died: {cause}") from None
        self.kill()
        raise TrialError(Failure.TIMEOUT, f"still running after {limit:g} s")

    def kill(self) -> None:
        """Also ends a compiler that the worker has started. Safe from any thread."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process stuck in the driver cannot be reaped
            self._process.wait(10)


def call_in_worker(job: Callable[..., T], *args: Any) -> T:
    """In a process of its own, which may crash or start CUDA without harm to the caller's."""
    worker = Worker()
    try:
        return worker.call(job, *args)
    finally:
        worker.kill()


def serve(descriptor: int, parent_id: int) -> None:
    global _parent
    _parent = Connection(descriptor)
    threading.Thread(target=_follow_parent, args=(parent_id,), daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            _parent.send(_answer(_parent.recv_bytes()))


def _answer(packed: bytes) -> tuple[str, Any]:
    try:
        job, args = pickle.loads(packed)
        return "result", job(*args)
    except (Error, TrialError) as error:
        return "error", error
    except MemoryError as error:
        return "error", TrialError(Failure.MEMORY, str(error) or "out of memory")
    except Exception:
        return "error", Error(f"a worker process failed:\n{traceback.format_exc()}")


def _follow_parent(parent_id: int) -> None:
    """Ends the worker when its parent dies, even in the middle of a kernel that never returns."""
    while os.getppid() == parent_id:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)
