"""Tunes and exports row_norm.cu, with the same checks and isolation as the built-in kernels."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import gputune as gt


class RowNorm(gt.Template):
    def __init__(self, rows: int, columns: int) -> None:
        self.name, self.shape = f"row_norm_{rows}x{columns}", (rows, columns)
        self.space = gt.Space({"THREADS": [32, 64, 128, 256, 512], "UNROLL": [1, 2, 4]})
        self.default = {"THREADS": 128, "UNROLL": 1}
        self.source = Path(__file__).with_name("row_norm.cu").read_text()

    def render(self, config: dict[str, Any]) -> gt.Kernel:
        constants = config | {"COLUMNS": self.shape[1]}
        preamble = "".join(f"constexpr int {name} = {value};\n" for name, value in constants.items())
        buffers = (gt.Buffer("x", "float32", self.shape), gt.Buffer("y", "float32", self.shape, role="output"))
        launch = gt.Launch("row_norm", grid=(self.shape[0],), block=(config["THREADS"],), args=("x", "y"))
        return gt.Kernel(preamble + self.source, buffers, (launch,))

    def reference(self, inputs: Mapping[str, Any]) -> Any:
        return inputs["x"] / np.linalg.norm(inputs["x"], axis=1, keepdims=True)


[task] = gt.tune([gt.Task(RowNorm(256, 1000))], records="row_norm.h5").tasks
print(task.config, task.seconds, task.evidence)
gt.export("row_norm.h5", "row_norm_kernels")
