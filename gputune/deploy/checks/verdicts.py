"""Whether a kernel has passed on this model of GPU: found out once, and then kept in the compile cache."""

import contextlib
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gputune.backend import nvrtc
from gputune.backend.cache import cache_path, read_sealed, write_sealed
from gputune.backend.gpu import Gpu, trial_failures
from gputune.core.digest import digest_of
from gputune.core.errors import Error
from gputune.core.kernel import Kernel
from gputune.core.trial import Failure, TrialError

PASSED = "passed"
REPORT = "Please report it to gputune's maintainers, with this message and the output of `gputune doctor --kernels`."

_one_at_a_time = threading.Lock()  # each check takes a layer's worth of memory


def code_digest(kernel: Kernel, cubin: bytes | None) -> str:
    """Of all that decides what a GPU executes."""
    return digest_of((kernel.to_dict(), cubin or nvrtc.version()), 32)


class Verdicts:
    """A verdict is PASSED, or else what went wrong."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._known: dict[str, str] = {}

    def known(self, digest: str) -> str | None:
        with contextlib.suppress(Error):
            if digest not in self._known and (stored := read_sealed(self._path(digest))):
                self._known[digest] = stored.decode()
        return self._known.get(digest)

    def reach(self, digest: str, name: str, check: Callable[[], object]) -> str:
        """`check` raises TrialError unless the kernel passes."""
        gpu = self._gpu
        if self._is_capturing():
            raise Error(
                f"{name} has yet to be checked on {gpu.info.name}, which cannot be done while a CUDA graph is being "
                "captured; make the same call once before the capture, or use lib.prepare"
            )
        with _one_at_a_time, gpu.cupy.cuda.Device(gpu.info.index):
            try:
                with trial_failures():
                    stream = gpu.cupy.cuda.Stream(non_blocking=True)
                    gpu.stream.synchronize()  # so that the kernel is not blamed for earlier work
            except TrialError as error:
                raise Error(f"the GPU had failed before {name} could be checked: {error.message}") from error
            try:
                with gpu.on_stream(stream):
                    self._with_memory(name, check)
            except TrialError as error:
                verdict = self._keep(digest, error.message)
                if self._still_works(stream):
                    return verdict
                raise Error(
                    f"{name} crashed in its check on {gpu.info.name} ({verdict}), and CUDA cannot go on in this "
                    f"process. When you start again, another kernel takes its place. {REPORT}"
                ) from error
            return self._keep(digest, PASSED)

    def _with_memory(self, name: str, check: Callable[[], object]) -> None:
        """Outside CuPy's pool, which would keep it from PyTorch. On a full GPU, managed memory spills to the host."""
        cuda = self._gpu.cupy.cuda
        for allocator in (None, cuda.malloc_managed):
            try:
                with trial_failures(), cuda.using_allocator(allocator):
                    check()
                return
            except TrialError as error:
                if error.failure != Failure.BUSY:
                    raise
                cause = error.message
        raise Error(f"too little memory is free to check {name} before its first use: {cause}")

    def _is_capturing(self) -> bool:
        torch = sys.modules.get("torch")
        in_torch = torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return bool(in_torch or self._gpu.stream.is_capturing())

    @staticmethod
    def _still_works(stream: Any) -> bool:
        with contextlib.suppress(TrialError), trial_failures():
            stream.synchronize()
            return True
        return False

    def _keep(self, digest: str, verdict: str) -> str:
        self._known[digest] = verdict
        with contextlib.suppress(Error):  # a service with no folder to write to checks at each start
            write_sealed(self._path(digest), verdict.encode())
        return verdict

    def _path(self, digest: str) -> Path:
        return cache_path(".verdict", digest, self._gpu.info.name)
