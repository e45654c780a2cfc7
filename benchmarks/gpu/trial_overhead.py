"""The host's work and the bytes over the bus for a trial of ResNet-50 at batch 32, as a V100's worker runs it.

It runs over the STAND-IN with the launches skipped, so it says nothing of the GPU's share.
The stand-in's own work counts as the host's.
"""

import pickle
import statistics
import tempfile
import time
from pathlib import Path

import gputune as gt
from benchmarks.gpu import standin
from gputune.backend import nvrtc
from gputune.runner import jobs, timing
from gputune.runner.worker import pack
from gputune.templates.built_in import BuiltInKernel

TRIALS = 5  # for each task, in turns, after its first


def main(folder: Path) -> None:
    configure = standin.install(folder)
    configure(l2=6 * 2**20)
    jobs.claim_gpu(0)
    gpu, packed = jobs.claimed().gpu, {}
    for task in gt.load_tasks("resnet50", batch=32):
        operator = BuiltInKernel(task.workload, gpu.info.target)
        kernel = operator.render(operator.default())
        candidate = jobs.Candidate(operator.default(), kernel, nvrtc.build(kernel, gpu.info.target))
        assert operator.fingerprint  # as the tuner has it, before it sends the task
        job = pack(jobs.measure, operator, [candidate], jobs.Policy(10), timing.SAMPLES, None)
        packed[task.name] = job, operator.estimate(operator.default())

    def trial(job: bytes, estimate: float) -> tuple[float, int]:
        configure(skip_launches=True, launch_seconds=estimate)  # so that graphs get their real number of calls
        start, before = time.perf_counter(), gpu.cupy.counts["transferred"]
        function, arguments = pickle.loads(job)
        function(*arguments)
        return time.perf_counter() - start, gpu.cupy.counts["transferred"] - before

    first = [trial(*task) for task in packed.values()]
    later = [[trial(*task) for task in packed.values()] for _ in range(TRIALS)]
    times = [statistics.median(seconds for seconds, _ in column) for column in zip(*later, strict=True)]
    print(f"once, for all tasks: {sum(s for s, _ in first):.0f} s, {sum(b for _, b in first) / 1e9:.1f} GB uploaded")
    print(f"host work for a trial: {statistics.mean(times) * 1e3:.1f} ms on average, {max(times) * 1e3:.1f} ms at most")
    print(f"copied to or from the host for a trial: at most {max(b for turn in later for _, b in turn)} bytes")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
