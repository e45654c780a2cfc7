"""Every call into CuPy: finding GPUs, allocating, loading, launching and timing."""

import functools
import logging
import sys
import tempfile
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gputune.backend import driver, nvrtc
from gputune.backend.array_kernels import ArrayKernels
from gputune.backend.device import Device
from gputune.core.errors import Error, one_of
from gputune.core.kernel import CONSTANT, DeviceArray, Kernel, Launch, Launcher, Upload
from gputune.core.target import TARGETS, Target, nearest_target
from gputune.core.trial import Failure, TrialError
from gputune.core.workload import Array

RUNNERS = ("auto", "cuda", "offline")
INSTALL_CUPY = "pip install 'cupy-cuda12x>=14,<14.3'"
PER_THREAD_STREAM = 2  # the one handle of every thread's own default stream

_raising_limits = threading.Lock()

log = logging.getLogger("gputune")


@dataclass(frozen=True)
class GpuInfo:
    index: int
    name: str
    uuid: str
    bus_id: str
    driver: str
    target: Target


@functools.cache
def import_cupy() -> Any:
    """On demand, as it takes seconds."""
    try:
        import cupy
    except Exception as error:  # beside the wrong cuda-bindings, it is a TypeError
        raise Error(f"CuPy does not load ({type(error).__name__}: {error}); mend it with: {INSTALL_CUPY}") from error
    return cupy


def has_nvidia_device() -> bool:
    """Whether the machine has an NVIDIA GPU at all, with a working driver or not."""
    if any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so.1").exists():
        return True
    return any(
        (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text().startswith("0x03")
        for device in Path("/sys/bus/pci/devices").glob("*")
    )


def uses_gpu(runner: str) -> bool:
    """Resolves "auto". A GPU with a broken driver is an error later on, and no reason to go offline."""
    if one_of("runner", runner, RUNNERS) == "auto" and not has_nvidia_device():
        log.warning(
            "This machine has no NVIDIA GPU, so gputune works offline: kernels run on the CPU, and times are estimates."
        )
        return False
    return runner != "offline"


def count_gpus() -> int:
    runtime = import_cupy().cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        raise Error(
            f"CUDA finds no usable GPU ({error}). Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            'or choose runner "offline" to go on without one'
        ) from error


@functools.cache
def describe_gpu(index: int) -> GpuInfo:
    cuda = import_cupy().cuda
    properties, attributes = cuda.runtime.getDeviceProperties(index), cuda.Device(index).attributes
    name, capability = properties["name"].decode(), 10 * properties["major"] + properties["minor"]
    words = "".join(letter if letter.isalnum() else " " for letter in name.lower()).split()
    known = next((word for word in (*words, *(word.removesuffix("s") for word in words)) if word in TARGETS), None)
    like = TARGETS[known] if known and TARGETS[known].capability == capability else nearest_target(capability)
    target = replace(
        like,
        name=like.name if like.name == known else "-".join(words),
        capability=capability,
        sms=attributes["MultiProcessorCount"],
        clock_hz=attributes.get("ClockRate", 0) * 1e3 or like.clock_hz,
        memory_bytes=properties["totalGlobalMem"],
        bandwidth=attributes.get("MemoryClockRate", 0) * 2e3 * attributes["GlobalMemoryBusWidth"] / 8 or like.bandwidth,
        l2_bytes=attributes["L2CacheSize"],
        shared_per_sm=attributes["MaxSharedMemoryPerMultiprocessor"],
        shared_per_block=attributes["MaxSharedMemoryPerBlockOptin"],
        threads_per_sm=attributes["MaxThreadsPerMultiProcessor"],
        blocks_per_sm=attributes["MaxBlocksPerMultiprocessor"],
    )
    # CuPy reads the UUID as a C string, which runs on past its 16 bytes or stops at a zero among them.
    bus_id, raw = cuda.Device(index).pci_bus_id, properties["uuid"][:16]
    identity = f"GPU-{uuid.UUID(bytes=raw if len(raw) == 16 else driver.device_uuid(bus_id))}"
    major, minor = divmod(cuda.runtime.driverGetVersion() // 10, 100)
    return GpuInfo(index, name, identity, bus_id, f"CUDA {major}.{minor}", target)


@contextmanager
def trial_failures() -> Iterator[None]:
    """Turns CUDA's errors into failed trials."""
    cuda = import_cupy().cuda
    try:
        yield
    except cuda.memory.OutOfMemoryError as error:
        raise TrialError(Failure.BUSY, str(error)) from error
    except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
        if "OUT_OF_MEMORY" in str(error) or "MemoryAllocation" in str(error):
            raise TrialError(Failure.BUSY, str(error)) from error
        refused = "OUT_OF_RESOURCES" in str(error) or "INVALID_VALUE" in str(error)
        raise TrialError(Failure.LAUNCH if refused else Failure.FAULT, str(error)) from error


class Gpu(Device):
    """The current CuPy device. Work goes to the current stream."""

    def __init__(self) -> None:
        self.cupy = import_cupy()
        self.info = describe_gpu(self.cupy.cuda.runtime.getDevice())

    @classmethod
    def claim(cls, index: int) -> "Gpu":
        """Make a GPU current, with a stream of our own: the default one cannot be captured."""
        import_cupy().cuda.Device(index).use()
        gpu = cls()
        gpu.own_stream.use()
        return gpu

    @functools.cached_property
    def own_stream(self) -> Any:
        return self.cupy.cuda.Stream(non_blocking=True)

    @functools.cached_property
    def arrays(self) -> ArrayKernels:
        return ArrayKernels(self.load)

    def torch_device(self, torch: Any) -> Any:
        return torch.device("cuda", self.info.index)

    def empty(self, shape: tuple[int, ...], dtype: str) -> DeviceArray:
        return self.cupy.empty(shape, dtype)

    def upload(self, array: DeviceArray, values: Array) -> None:
        array.set(values)

    def download(self, array: DeviceArray) -> Array:
        values: Array = array.get()
        return values

    def copy_bytes(self, to: DeviceArray, source: DeviceArray, nbytes: int) -> None:
        """Between contiguous arrays. It needs no kernel."""
        to.data.copy_from_device_async(source.data, nbytes)

    def holds(self, array: DeviceArray | Array) -> bool:
        return isinstance(array, self.cupy.ndarray)

    def build(self, kernel: Kernel) -> nvrtc.Binary:
        """A GPU that is newer than NVRTC gets PTX, which its driver compiles."""
        is_newer = self.info.target.capability > max(nvrtc.architectures())
        return nvrtc.build_ptx(kernel) if is_newer else nvrtc.build(kernel, self.info.target)

    def load(self, kernel: Kernel, cubin: Path | None = None) -> Launcher:
        """CuPy remembers modules by path: never reuse one for other contents."""
        if cubin is None:
            binary = self.build(kernel)
            cubin, kernel = binary.file(kernel), binary.linked(kernel)
        module = self.cupy.RawModule(path=str(cubin))
        functions = {launch.entry: module.get_function(kernel.symbol(launch.entry)) for launch in kernel.launches}
        constants = {b.name: (module.get_global(kernel.symbol(b.name)), b.nbytes) for b in kernel.with_role(CONSTANT)}
        # Kernels that differ only in their launches share a function, so its limit may only ever rise.
        with _raising_limits:
            for launch in kernel.launches:
                if launch.shared_bytes > functions[launch.entry].max_dynamic_shared_size_bytes:
                    functions[launch.entry].max_dynamic_shared_size_bytes = launch.shared_bytes

        def launcher(launch: Launch, arrays: Sequence[DeviceArray]) -> None:
            functions[launch.entry](
                launch.grid, launch.block, (*arrays, *launch.values), shared_mem=launch.shared_bytes
            )

        def with_values(launch: Launch, arrays: Sequence[DeviceArray]) -> None:
            if not isinstance(launch, Upload):
                # CuPy passes a NumPy array of one element by value, whatever its type.
                launcher(launch, [np.array([each]) if isinstance(each, np.generic) else each for each in arrays])
                return
            (variable, nbytes), runtime = constants[launch.entry], self.cupy.cuda.runtime
            source = arrays[0] if isinstance(arrays[0], int) else arrays[0].data.ptr
            runtime.memcpyAsync(variable.ptr, source, nbytes, runtime.memcpyDeviceToDevice, self.stream.ptr)

        vars(launcher)["functions"] = vars(with_values)["functions"] = functions
        return launcher if kernel.is_plain else with_values

    def load_image(self, kernel: Kernel, cubin: bytes) -> Launcher:
        """From a cubin in memory, such as an export's after its checksum has passed."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.cubin")
            path.write_bytes(cubin)
            return self.load(kernel, path)

    def graph(self, launches: Sequence[tuple[Launcher, Launch, Sequence[int]]]) -> driver.KernelGraph:
        """Of plain kernels' launches, with their buffers' addresses."""
        self.cupy.cuda.Device(self.info.index).use()  # which gives a new thread its context
        functions = (vars(launcher)["functions"][launch.entry].kernel.ptr for launcher, launch, _ in launches)
        return driver.KernelGraph([(function, *rest[1:]) for function, rest in zip(functions, launches, strict=True)])

    def foreign_stream(self, handle: int) -> Any:
        """Another library's stream."""
        with warnings.catch_warnings():
            # Its successor, Stream.from_external, is absent from CuPy 13.
            warnings.simplefilter("ignore", DeprecationWarning)
            return self.cupy.cuda.ExternalStream(handle, self.info.index)

    @property
    def stream(self) -> Any:
        return self.cupy.cuda.get_current_stream()

    def is_capturing(self) -> bool:
        """Whether this thread is recording a graph, with CuPy or with PyTorch."""
        torch = sys.modules.get("torch")
        in_torch = torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return bool(in_torch or self.stream.is_capturing())

    @contextmanager
    def on_stream(self, stream: Any) -> Iterator[None]:
        """CuPy's own `with stream:` returns to the enclosing `with`, and so forgets a caller's `stream.use()`."""
        before = self.stream
        stream.use()
        try:
            yield
        finally:
            before.use()

    def free_cached_memory(self) -> None:
        """Hands what CuPy's pool holds unused back to the driver, for modules, graphs and PyTorch."""
        self.cupy.get_default_memory_pool().free_all_blocks()

    def synchronize(self) -> None:
        self.stream.synchronize()

    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        """Record `work`'s launches as a CUDA graph, and return what replays it. It keeps no buffer alive."""
        stream = self.stream
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
        replay: Callable[[], object] = graph.launch
        return replay

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        """Like `capture`, whatever the current stream is: the default one cannot be captured."""
        with self.on_stream(self.cupy.cuda.Stream(non_blocking=True)):
            return self.capture(work)

    def elapsed(self, work: Callable[[], object], lead_in: Callable[[], object] | None = None) -> float:
        """Seconds on the GPU. `lead_in` keeps it busy meanwhile, so that the time to submit `work` stays out."""
        start, end = self.cupy.cuda.Event(), self.cupy.cuda.Event()
        if lead_in:
            lead_in()
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(self.cupy.cuda.get_elapsed_time(start, end)) / 1e3
