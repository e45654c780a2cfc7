"""Makes PyTorch's CPU tensors pass for those of the stand-in's GPU, with streams, graphs and made-up times."""

import contextlib
import threading

import cupy
import torch
from cupy import _memory
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gputune.backend.gpu import Gpu
from gputune.runner.torch_cuda import Precision

_state = threading.local()


class Stream:
    def __init__(self, stream_ptr, device=None):
        self.cuda_stream, self.cupy = stream_ptr, cupy.cuda.ExternalStream(stream_ptr)

    def synchronize(self):
        self.cupy.synchronize()


def current_stream(device=None):
    return getattr(_state, "stream", Stream(0))


def _storages(values):
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}


class _Clock(TorchDispatchMode):
    """Charges each operator's time to the current stream, or to the graph that it is recording."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, now, graph = operator.overloadpacket.__name__, cupy.settings(), getattr(_state, "graph", None)
        if graph and name in now.get("uncapturable", ()):
            graph.spoilt = True
            raise RuntimeError("operation not permitted when stream is capturing")
        if name in now.get("missing_operators", ()):
            raise RuntimeError("no kernel image is available for execution on the device")
        result = operator(*args, **(kwargs or {}))
        seconds = 0 if operator.is_view or name.startswith("empty") else now.get("torch_seconds", 0.1)
        if name == "convolution" and Precision.current(torch).conv_tf32:
            seconds *= now.get("tf32_share", 1)
        if graph:
            graph.seconds += seconds
            graph.read |= _storages(args) - graph.own
            graph.own |= _storages(result) - graph.read
        else:
            current_stream().cupy._run(None, seconds)
        return result


@contextlib.contextmanager
def stream(chosen):
    before, _state.stream = current_stream(), chosen
    try:
        with _Clock() if before.cuda_stream == 0 else contextlib.nullcontext():
            yield
    finally:
        _state.stream = before


class CUDAGraph:
    """It keeps what was allocated during the capture, and none of its inputs."""

    def capture_begin(self, pool=None, capture_error_mode="global"):
        current_stream().cupy.begin_capture()
        self.seconds, self.spoilt, self.read, self.own, self.pool = 0.0, False, set(), set(), []
        _state.graph = self

    def capture_end(self):
        _state.graph, self.launches = None, current_stream().cupy.end_capture()
        if self.spoilt:
            raise RuntimeError("operation failed due to a previous error during capture")

    def replay(self):
        if any(storage.expired() for storage in self.read):
            raise AssertionError("a graph replays on a tensor that was freed")
        self.launches.launch(current_stream().cupy)
        current_stream().cupy._run(None, self.seconds)


@contextlib.contextmanager
def graph(cuda_graph):
    """Like PyTorch's, it stays on a stream of its own when the capture fails."""
    before, _state.stream = current_stream(), Stream(cupy.cuda.Stream().ptr)
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()
        _state.stream = before


def install(replace, available=False):
    """`replace` is setattr, or one that can be undone. Tracing starts CUDA if it seems to be `available`."""
    address_of = torch.Tensor.data_ptr

    def data_ptr(tensor):
        address = address_of(tensor)
        if type(tensor) in (torch.Tensor, torch.nn.Parameter):
            [storage] = _storages(tensor)
            whole = tensor.untyped_storage()
            is_new = _memory.register(whole.data_ptr(), whole.nbytes(), lambda: not storage.expired())
            if (recording := getattr(_state, "graph", None)) and (is_new or storage in recording.own):
                recording.pool.append(tensor)
        return address

    replace(torch.Tensor, "data_ptr", data_ptr)
    replace(Gpu, "torch_device", lambda gpu, torch: torch.device("cpu"))
    ours = {"ExternalStream": Stream, "current_device": cupy.cuda.runtime.getDevice}
    ours |= {"is_current_stream_capturing": lambda: current_stream().cupy.is_capturing()}
    ours |= {item.__name__: item for item in (current_stream, stream, CUDAGraph, graph)}
    for name, value in (ours | ({"is_available": lambda: True} if available else {})).items():
        replace(torch.cuda, name, value)
