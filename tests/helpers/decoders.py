"""ONNX decoders with past keys and values, and ONNX Runtime's answers for them."""

import lzma
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx_models import Builder

FAMILIES = ("llama", "qwen2", "mistral", "gpt2")
POSITIONS = 16  # of `summing`


def optimum(family, folder):
    """With its weights as external data, as those of a large model are."""
    model = onnx.load_from_string(
        lzma.decompress((Path(__file__).parents[1] / f"data/decoders/{family}.onnx.xz").read_bytes())
    )
    onnx.save(model, path := folder / f"{family}.onnx", save_as_external_data=True, location=f"{family}.onnx_data")
    return path


def summing(path, total="past + 1", axis=2):
    """Its logits are sums over the tokens so far. Its causal mask and its sizes are written as in older exports."""
    net = Builder(input_ids=["batch", "sequence_length"], past=["batch", 1, "past", 8], attention_mask=["batch", total])
    present = net.Concat("past", net.Unsqueeze(net.Gather(net.random(8, 8), "input_ids"), [1]), axis=axis)
    past, new = net.Shape("past", start=2, end=3), net.Shape("input_ids", start=1)
    among_new = net.Slice(np.tri(POSITIONS, dtype="float32"), [0, 0], net.Concat(new, new, axis=0), [0, 1])
    causal = net.Concat(net.Expand(1.0, net.Concat(new, past, axis=0)), among_new, axis=1)
    seen = net.Mul(causal, net.Unsqueeze(net.Cast("attention_mask", to=onnx.TensorProto.FLOAT), [1]))
    decay = net.Slice(net.random(POSITIONS, 1, low=0.5, high=2), [0], net.Add(past, new), [0])
    sums = net.ReduceSum(net.Mul(net.Unsqueeze(seen, [3]), net.Mul(present, decay)), [2], keepdims=0)
    net.nodes.append(onnx.helper.make_node("Identity", [sums], ["logits"]))
    return net.save(path, "logits", present, input_ids="int64", attention_mask="int64")


class Reference:
    """A batch of sequences on ONNX Runtime. All rows but the first start with one token of padding."""

    def __init__(self, path, batch=1):
        self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self._ports = {port.name: port for port in self._session.get_inputs()}
        self.past = {
            name: np.zeros((batch, port.shape[1], 0, port.shape[3]), "float32")
            for name, port in self._ports.items()
            if len(port.shape) == 4
        }
        self.batch, self.length = batch, 0

    def step(self, ids):
        """The inputs without the past, the past, and the outputs."""
        ids, past = np.array(ids, "int64").reshape(self.batch, -1), self.past
        self.length += ids.shape[1]
        mask = np.ones((self.batch, self.length), "int64")
        mask[1:, 0] = 0
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - mask)[:, -ids.shape[1] :]}
        inputs = {name: array for name, array in inputs.items() if name in self._ports}
        outputs = self._session.run(None, inputs | past)
        self.past = dict(zip(past, outputs[1:], strict=True))
        return inputs, past, outputs

    def greedy(self, prompt, count):
        tokens = []
        while len(tokens) < count:
            tokens.append(int(self.step(tokens[-1:] or prompt)[2][0][0, -1].argmax()))
        return tokens
