"""Runs the onnx package's own cases of single operators through `lib.model`."""

import functools
import warnings

import ml_dtypes
import numpy as np
import onnx

import gputune as gt

# Their inputs after the first decide shapes, so they become constants, as they are in a real network.
WITH_SETTINGS = {
    *("Reshape", "Squeeze", "Unsqueeze", "Expand", "Slice", "Split", "Pad", "Tile", "Resize", "Upsample", "CumSum"),
    *(
        f"Reduce{name}"
        for name in ("Max", "Mean", "Min", "Sum", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
    ),
}


@functools.cache
def node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases()


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def verdict(case, path, runner="offline", folded=False):
    """It is "right", "rounding" (within 4 steps of a 16-bit float), "wrong" or "refused"; with the reason."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs, expected = ([_array(value) for value in part] for part in case.data_sets[0])
    feeds = dict(zip((value.name for value in model.graph.input), inputs, strict=True))
    if not all(isinstance(value, np.ndarray) for value in (*inputs, *expected)):
        return "refused", "it has sequences or optional values"
    [op, *others] = (node.op_type for node in model.graph.node)
    settings = list(feeds)[1:2] if op in ("OneHot", "CenterCropPad") else list(feeds)[1:] * (op in WITH_SETTINGS)
    fixed = list(feeds) if folded else [] if others else settings
    model.graph.initializer.extend(onnx.numpy_helper.from_array(feeds.pop(name), name) for name in fixed)
    if op == "LayerNormalization" and not others:  # its other outputs are for training
        del model.graph.output[1:], expected[1:]
    onnx.save(model, path)
    try:
        outputs = gt.load(None, runner).model(path).run(feeds)
    except gt.Error as error:
        return "refused", str(error)
    found = [_compared(*pair) for pair in zip(outputs, expected, strict=True)]
    return max(found, key=lambda pair: ("right", "rounding", "wrong").index(pair[0]))


def _compared(got, wanted):
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return "wrong", f"{got.dtype}{list(got.shape)} for {wanted.dtype}{list(wanted.shape)}"
    if "float" not in got.dtype.name:
        return ("right", "") if np.array_equal(got, wanted) else ("wrong", f"{got} for {wanted}")
    a, b = got.astype(np.float64), wanted.astype(np.float64)
    if np.allclose(a, b, rtol=1e-3, atol=1e-5, equal_nan=True):
        return "right", ""
    steps = 4 * float(ml_dtypes.finfo(got.dtype).eps) * (got.itemsize == 2)
    near = np.allclose(a, b, rtol=0, atol=steps * np.abs(b[np.isfinite(b)]).max(initial=0), equal_nan=True)
    return "rounding" if near else "wrong", f"off by up to {np.nanmax(np.abs(a - b)):.3g}"
