"""The onnx package's SqueezeNet and ResNet-50, with random weights: tuned and run offline, against ONNX Runtime."""

import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from onnx_models import onnx_runtime, with_random_weights

import gputune as gt


def check(name: str, folder: Path) -> None:
    path, records = with_random_weights(name, folder / f"{name}.onnx"), folder / f"{name}.h5"
    start = time.perf_counter()
    tasks = gt.load_tasks(path)
    print(f"{name}: {len(tasks)} tasks found in {time.perf_counter() - start:.2f} s")
    x = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    half = len(tasks) // 2
    for state, more in (("untuned", []), ("half-tuned", tasks[:half]), ("tuned", tasks[half:])):
        if more:
            gt.tune(more, records, runner="offline")
        model = gt.load(records if more else None, "offline", strict=state == "tuned").model(path)
        inputs = {model.input_names[0]: x}
        got, expected = model.run(inputs)[-1], onnx_runtime(path, inputs)[-1]
        error = np.abs(got - expected).max() / np.abs(expected).max()
        print(f"  {state}: the largest error in the logits is {error:.1e} of the largest logit", flush=True)
        assert error < 1e-4


if __name__ == "__main__":
    warnings.simplefilter("ignore", gt.UntunedWarning)
    with tempfile.TemporaryDirectory() as scratch:
        for network in ("resnet50", "squeezenet"):
            check(network, Path(scratch))
