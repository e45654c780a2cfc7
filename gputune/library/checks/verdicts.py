"""Whether a kernel has passed on this model of GPU: found out once, and then kept in the compile cache."""

import contextlib
import threading
import zlib
from collections.abc import Callable
from pathlib import Path

from gputune.backend import nvrtc
from gputune.backend.cache import cache_folder, read_sealed, write_sealed
from gputune.backend.gpu import Gpu, trial_failures
from gputune.core.digest import digest_of
from gputune.core.errors import Error
from gputune.core.kernel import Kernel
from gputune.core.trial import Failure, TrialError

PASSED, FAILED = "passed", "failed"
REPORT = "Please report it to gputune's maintainers, with this message and the output of `gputune doctor --kernels`."

_one_at_a_time = threading.Lock()  # each check takes a layer's worth of memory


def code_digest(kernel: Kernel, cubin: bytes | None) -> str:
    """Of all that decides what a GPU executes."""
    return digest_of((kernel.to_dict(), cubin or nvrtc.version()), 32)


class Verdicts:
    """A verdict is PASSED, or else what went wrong.

    c/check.c goes by the same files. Its check is smaller, and the files that it writes lack the seal to count here.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._known: dict[str, str] = {}

    def known(self, digest: str) -> str | None:
        with contextlib.suppress(Error):
            for ending in (FAILED, PASSED):
                if digest not in self._known and (stored := read_sealed(self._path(digest, ending))):
                    self._known[digest] = stored.decode()
        return self._known.get(digest)

    def reach(self, digest: str, name: str, check: Callable[[], object]) -> str:
        """`check` raises TrialError unless the kernel passes."""
        gpu = self._gpu
        with _one_at_a_time, gpu.cupy.cuda.Device(gpu.info.index):
            if gpu.is_capturing():
                raise Error(
                    f"{name} has yet to be checked on {gpu.info.name}, which cannot be done while a CUDA graph is "
                    "being captured; make the same call once before the capture, or use lib.prepare"
                )
            if earlier := self._pending_error():
                raise Error(f"the GPU had failed before {name} could be checked: {earlier}")
            with gpu.on_stream(gpu.cupy.cuda.Stream(non_blocking=True)):
                error, is_cudas = self._attempt(check)
                if error is None or not is_cudas:
                    return self._keep(digest, error.message if error else PASSED)
                if self._pending_error():
                    raise Error(
                        f"{name} crashed in its check on {gpu.info.name} ({self._keep(digest, error.message)}), and "
                        f"CUDA cannot go on. When you start the program again, another kernel takes its place. {REPORT}"
                    )
        if error.failure == Failure.LAUNCH:
            return error.message
        raise Error(f"{name} could not be checked before its first use: {error.message}")

    def _attempt(self, check: Callable[[], object]) -> tuple[TrialError | None, bool]:
        """What went wrong, and whether CUDA said so.

        Its memory lies outside CuPy's pool, which would keep it from PyTorch. Managed memory can spill to the host.
        """
        cuda = self._gpu.cupy.cuda
        for allocator in (None, cuda.malloc_managed):
            try:
                with trial_failures(), cuda.using_allocator(allocator):
                    check()
                return None, False
            except TrialError as error:
                is_cudas = error.__cause__ is not None and not isinstance(error.__cause__, TrialError)
                cause = "too little memory is free: " * (is_cudas and allocator is not None) + error.message
                failure = TrialError(error.failure, cause)  # with no traceback to keep the buffers alive
            if failure.failure != Failure.BUSY:
                break
        return failure, is_cudas

    def _pending_error(self) -> str | None:
        try:
            with trial_failures():
                self._gpu.synchronize()
        except TrialError as error:
            return error.message
        return None

    def _keep(self, digest: str, verdict: str) -> str:
        self._known[digest] = verdict
        with contextlib.suppress(Error):  # a service with no folder to write to checks at each start
            write_sealed(self._path(digest, PASSED if verdict == PASSED else FAILED), verdict.encode())
        return verdict

    def _path(self, digest: str, ending: str) -> Path:
        return cache_folder() / f"{digest}.{zlib.crc32(self._gpu.info.name.encode()):08x}.{ending}"
