"""The contract that every registered operator and variant keeps, and an operator unlike all of them."""

import json
import random
from dataclasses import dataclass

import pytest
from draws import VARIANTS, draw_case, draw_workload
from support import ROOT, assert_close, built_in, random_inputs, to_device

import gputune as gt
from gputune.core.activation import ACTIVATIONS
from gputune.core.analytic import Work
from gputune.core.target import TARGETS
from gputune.core.workload import Workload
from gputune.plan import generated
from gputune.plan.generated.operator import Call, scalar
from gputune.runner import jobs
from gputune.runner.options import RunnerOptions
from gputune.templates.ops import OPERATORS, workload_from_dict
from gputune.templates.source import build_kernel
from gputune.templates.variant import Variant
from gputune.tools.bench import bench


def undrawn(listed):
    """The registered operators and variants that the draws lack."""
    missing = set()
    for op in OPERATORS:
        drawn = [variant for listed_op, variant in listed if listed_op == op]
        declared = draw_workload(random.Random(0), op, drawn[0]).variants(TARGETS["h100"]) if drawn else ()
        missing |= {(op, variant.name) for variant in declared if variant.name not in drawn} if drawn else {(op, "")}
    return missing


def test_every_variant_has_draws():
    assert not undrawn(VARIANTS), "add these to tests/helpers/draws.py"
    assert undrawn([pair for pair in VARIANTS if pair != ("dense", "gemv")]) == {("dense", "gemv")}


@pytest.mark.long
@pytest.mark.parametrize(("op", "variant"), VARIANTS)
def test_the_contract(op, variant):
    """test_templates.py runs the same draws in number, and compiles them."""
    operator, config = draw_case(random.Random(f"contract {op} {variant}"), op, variant, TARGETS["a100"])
    workload, kernel = operator.workload, operator.render(config)
    assert type(workload) is OPERATORS[op] is getattr(gt, type(workload).__name__) and config["variant"] == variant
    assert workload_from_dict(json.loads(json.dumps(workload.to_dict()))) == workload
    assert workload.name.isidentifier() and workload.describe().startswith(op) and min(workload.sizes()) > 0
    assert {b.name: b.shape for b in kernel.buffers if b.role in ("input", "output", "inout")} == workload.shapes
    assert operator.default() in operator.space() and operator.estimate(config) >= operator.roofline() > 0
    assert len(operator.work(config)) == len(kernel.computing)
    assert f"{variant}=" in operator.fingerprint and operator.smaller()[0].problem(config) is None
    cases = operator.cases()
    assert len(cases) >= 2 and jobs.check_on_host(operator, config, 60).startswith("cpu")
    assert_vendor_agrees(workload, cases[-1])


def assert_vendor_agrees(workload, case):
    torch = pytest.importorskip("torch")

    def tensor(name, array):
        numbers = array if array.dtype.kind in "bi" else array.astype(float)
        return torch.from_numpy(numbers).permute(workload.pytorch_axes(name) or tuple(range(array.ndim)))

    calls = [call for label, call in workload.vendor_calls(torch) if "cudnn" not in label]
    assert calls
    for call in calls:
        got, expected = (
            call(**{name: tensor(name, array) for name, array in workload.vendor_inputs(case.inputs).items()}),
            tensor("y", case.expected),
        )
        # A projection's reference rounds the normalised input, which these float64 calls do not.
        rounding = {"rtol": 0, "atol": 8 * workload.element.epsilon} if getattr(workload, "staged_bytes", 0) else {}
        torch.testing.assert_close(got.reshape(expected.shape), expected, **rounding)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_means_the_same_everywhere(name, tmp_path):
    add = gt.BroadcastAdd((64,), (1,), activation=name)
    operator, row = built_in(add), ACTIVATIONS[name]
    for spelling in f"{name or ''} {row.spellings}".split():
        (tmp_path / "net.csv").write_text(f"op,input,weight,activation\nadd,64,1,{spelling}")
        assert gt.load_tasks(tmp_path / "net.csv")[0].workload == add
    assert jobs.check_on_host(operator, operator.default(), 60) == "cpu, whole"
    assert_vendor_agrees(add, operator.cases()[-1])


def test_an_unknown_activation_is_an_error_in_a_graph_too():
    with pytest.raises(gt.Error, match="activation must be one of"):
        generated.OPERATORS["Activation"](Call("", {"function": "mish"}, [()], "float32"), scalar(1, "float32"))


class Direct(Variant):
    name = "direct"
    rule = staticmethod(lambda threads: threads <= 64)

    def knobs(self):
        return {"threads": (32, 64, 128)}

    def rules(self):
        return [self.rule]

    def default(self):
        return {"threads": 64 if self.target.capability >= 80 else 32}

    def probes(self):
        return [{"threads": 32}]

    def render(self, config):
        lerp = self.workload
        launch = gt.Launch(lerp.name, -(-lerp.size // config["threads"]), config["threads"], lerp.shapes)
        return build_kernel(lerp, str(ROOT / "tests/data/lerp.cu"), [launch], sizes={"size": lerp.size}, knobs=config)

    def work(self, config):
        return [Work(1, config["threads"], 16, 16 * self.workload.size, 1, instructions=10)]


@dataclass(frozen=True)
class Lerp(Workload):
    """Three inputs, no weight and no exact check."""

    op = "lerp"
    size: int
    dtype: str = "float32"

    def _check(self):
        pass

    input_shapes = property(lambda self: dict.fromkeys(("a", "b", "t"), (self.size,)))
    output = property(lambda self: (self.size,))
    flops = property(lambda self: 3 * self.size)

    def variants(self, target):
        return [Direct(self, target)]

    def reference(self, inputs):
        return inputs["a"] + inputs["t"] * (inputs["b"] - inputs["a"])

    def tolerance(self, integers, gain):
        return 1e-6, 1e-5

    def vendor_calls(self, torch):
        yield "lerp", lambda a, b, t: torch.lerp(a, b, t)


@pytest.mark.long
def test_an_operator_with_three_inputs_needs_only_its_line_in_the_registry(standin_torch, monkeypatch, tmp_path, cli):
    monkeypatch.setitem(OPERATORS, "lerp", Lerp)
    lerp, path = Lerp(100), tmp_path / "r.h5"
    assert gt.tune(lerp, path, 5, runner="cuda").new_trials == 2
    [row] = bench([gt.Task(lerp)], path, RunnerOptions("cuda"))
    assert row.note == "lerp" and row.vendor and "lerp 100 100 100" in cli("show", path)[1]
    gt.export(path, tmp_path / "kernels")
    standin_torch(exports=[str(tmp_path / "kernels")])
    kernel, inputs = gt.load(tmp_path / "kernels", "cuda", strict=True).bind(lerp), random_inputs(lerp)
    assert_close(kernel(*(to_device("cuda", array) for array in inputs.values())), lerp.reference(inputs))


def test_a_variant_sees_its_target():
    assert [built_in(Lerp(8), target).default()["threads"] for target in ("v100", "a100")] == [32, 64]
    assert ["mma" in built_in(gt.Dense((8, 8), (8, 8), "float16"), t).variants for t in ("v100", "a100")] == [
        False,
        True,
    ]


def test_a_misspelt_parameter_in_a_rule_is_an_error(monkeypatch):
    monkeypatch.setattr(Direct, "rule", staticmethod(lambda thread: False))
    for use in (built_in(Lerp(8)).space, lambda: built_in(Lerp(8)).problem({"variant": "direct", "threads": 32})):
        with pytest.raises(TypeError, match=r"takes \['thread'\], but the knobs are threads"):
            use()
