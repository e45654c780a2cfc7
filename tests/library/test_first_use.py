"""No kernel gives a result before it has passed on that model of GPU, and what failed is never served."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
from draws import VARIANTS, draw_case, draw_forms, draw_ranges, takes_ranges
from faulty_gpu import MULTIPLIES, REPLACED, faulty, launches, new_model, one_layer
from onnx_models import Builder
from support import BODIES, DENSE, Scale, assert_close, built_in, random_inputs, to_device

import gputune as gt
from gputune.backend.gpu import Gpu, import_cupy
from gputune.core.target import TARGETS
from gputune.library.checks.on_gpu import run_probe
from gputune.library.checks.probe import operator_probes
from gputune.store.file import read_records
from gputune.store.series import all_series
from gputune.templates.built_in import BuiltInKernel

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning", "error::gputune.CheckWarning")


def called(lib, layer):
    """Holds a bound kernel to the reference."""
    inputs = random_inputs(layer)
    got = lib.bind(layer)(**{name: to_device("cuda", array) for name, array in inputs.items()})
    assert_close(got, layer.reference({name: array.astype(np.float64) for name, array in inputs.items()}))


def replaced(work):
    """The one warning's text."""
    with pytest.warns(gt.CheckWarning) as caught:
        work()
    [message] = [str(each.message) for each in caught if each.category is gt.CheckWarning]
    return message


@pytest.mark.long
@pytest.mark.parametrize(("op", "variant"), VARIANTS)
def test_a_right_kernel_passes(op, variant, cuda):
    def change(rng, workload):
        workload = draw_forms(rng, workload) if op == "dense" and rng.random() < 0.5 else workload
        return draw_ranges(rng, workload) if takes_ranges(op, variant) and rng.random() < 0.5 else workload

    gpu = Gpu()
    target = gpu.info.target if cuda == "gpu" else TARGETS["a100"]
    operator, config = draw_case(random.Random(f"first use {op} {variant}"), op, variant, target, change)
    if config is None:
        pytest.skip(f"this GPU or this shape lacks {variant}")
    if cuda != "gpu":
        from gputune.backend.host.device import HostDevice

        gpu = HostDevice()
        gpu.copy_bytes = lambda to, source, nbytes: np.copyto(to[:nbytes], source[:nbytes])
    kernel, probes = operator.render(config), operator_probes(operator, config)
    assert all(len(probe.places) for probe in probes)
    for probe in probes:
        run_probe(gpu, kernel, gpu.load(kernel), probe)


@pytest.mark.parametrize("route", ["dense", "patch", "model"])
@pytest.mark.parametrize("multiply", MULTIPLIES)
def test_a_faulty_multiply_never_reaches_the_caller(multiply, route, standin, request, tmp_path):
    if route == "patch":
        request.getfixturevalue("standin_torch")
    layer = faulty(standin, multiply)
    lib, inputs = gt.load(runner="cuda"), random_inputs(layer)
    assert lib.lookup(layer).config["variant"] == multiply

    def through_patch():
        import torch

        torch.compiler.reset()
        module = torch.nn.Linear(64, 40, bias=False)
        module.weight = torch.nn.Parameter(torch.from_numpy(inputs["w"]))
        with torch.no_grad():
            return lib.patch(module, compare=False)(torch.from_numpy(inputs["x"])).numpy()

    def call():
        got = {
            "dense": lambda: lib.dense(to_device("cuda", inputs["x"]), to_device("cuda", inputs["w"])),
            "patch": through_patch,
            "model": lambda: lib.model(one_layer(tmp_path / "net.onnx", layer, inputs)).run({"x": inputs["x"]})[0],
        }[route]()
        assert_close(got, inputs["x"].astype(np.float64) @ inputs["w"].astype(np.float64).T)

    if multiply in REPLACED:
        message = replaced(call)
        assert layer.name in message and f"'variant': '{multiply}'" in message
        assert lib.lookup(layer).config["variant"] == "wmma"
    else:
        with pytest.raises(gt.Error, match=f"no kernel is left for {layer.name}.*report.*doctor --kernels"):
            call()


def test_a_verdict_is_reached_once_for_each_model_of_gpu(standin):
    def launched(work):
        before = launches()
        work()
        return launches() - before

    for _ in range(2):
        new_model(standin)
        import_cupy().counts.clear()
        lib = gt.load(runner="cuda")
        assert launched(lambda: lib.prepare([DENSE])) == 1  # noqa: B023
        assert import_cupy().counts["allocated"] == 0
        assert launched(lambda: called(lib, DENSE)) == launched(lambda: called(gt.load(runner="cuda"), DENSE)) == 1  # noqa: B023


def test_a_failure_is_remembered(standin):
    layer = faulty(standin, "volta")
    first, before = replaced(lambda: gt.load(runner="cuda").prepare([layer])), launches()
    assert gt.load(runner="cuda").lookup(layer).config["variant"] == "wmma"
    assert replaced(lambda: gt.load(runner="cuda").prepare([layer])) == first and launches() == before


@pytest.mark.long
def test_only_a_measurement_on_this_model_spares_the_check(standin, tmp_path):
    new_model(standin)
    standin(replay_once=True)
    gt.tune(DENSE, tmp_path / "r.h5", 1, runner="cuda")
    gt.load(tmp_path / "r.h5", "cuda").prepare([DENSE])
    assert launches() == 0
    new_model(standin)
    gt.load(tmp_path / "r.h5", "cuda").prepare([DENSE])
    assert launches() == 1


@pytest.mark.long
def test_the_runner_up_comes_before_the_default(standin, tmp_path):
    gt.tune(DENSE, path := tmp_path / "r.h5", 6, runner="offline")
    [series] = all_series(read_records(path))
    ranked = [config for config, _ in sorted(series.trials(), key=lambda trial: trial[1])]
    winner = gt.load(path, "offline").lookup(DENSE)
    second = next(config for config in ranked if config != winner.config)
    knobs = winner._kernel.source[: winner._kernel.source.index("#if")]
    new_model(standin, "v100", (knobs, knobs + "#undef ACTIVATION\n#define ACTIVATION -v\n"))
    lib = gt.load(path, "cuda", strict=True)
    assert f"runs with {second}" in replaced(lambda: called(lib, DENSE))
    assert (lib.lookup(DENSE).config, lib.lookup(DENSE).seconds) == (second, None)


def test_strict_takes_no_untuned_kernel_in_a_winners_place(standin, tmp_path):
    layer = faulty(standin, "volta")
    gt.tune(layer, tmp_path / "r.h5", 1, runner="offline")
    with pytest.raises(gt.Error, match="no kernel is left"):
        gt.load(tmp_path / "r.h5", "cuda", strict=True).prepare([layer])


@pytest.mark.long
def test_nearest_and_ranged_kernels_are_checked(standin, tmp_path):
    layer = faulty(standin, "volta")
    ranged, near = gt.Dense((gt.Range(33, 64), 64), (40, 64), "float16"), gt.Dense((48, 64), (48, 64), "float16")
    gt.tune(ranged, tmp_path / "r.h5", 1, runner="offline")
    lib = gt.load(tmp_path / "r.h5", "cuda")
    assert (lib.lookup(layer).found, lib.lookup(near).found) == ("range", "nearest")
    assert ranged.name in replaced(lambda: called(lib, layer)) and near.name in replaced(lambda: called(lib, near))
    called(lib, gt.Dense((33, 64), (40, 64), "float16"))


@pytest.mark.long
def test_a_row_that_is_wrong_bars_a_kernel_that_would_pass(standin, tmp_path):
    layer = faulty(standin, "volta")
    gt.tune(layer, path := tmp_path / "r.h5", 1, runner="cuda")
    assert [trial["failure"] for trial in gt.load_trials(path)] == ["wrong"]
    standin(faults=())
    assert "when it was tuned" in replaced(lambda: called(gt.load(path, "cuda"), layer))
    gt.export(path, tmp_path / "k", for_tasks=[layer])
    assert json.loads((tmp_path / "k/manifest.json").read_text())["kernels"][0]["config"] == built_in(layer).plainest()
    new_model(standin)
    called(gt.load(path, "cuda"), layer)


def test_dirty_counters_and_stray_writes_show(standin, monkeypatch):
    layer = gt.Dense((32, 512), (32, 512))
    config = built_in(layer).default() | {"split_k": 2}
    monkeypatch.setattr(BuiltInKernel, "default", lambda self: config)
    gpu, kernel = Gpu(), built_in(layer).render(config)
    launcher, [probe] = gpu.load(kernel), operator_probes(built_in(layer), config)

    def spoiling(buffer, offset):
        def launch(each, arrays):
            launcher(each, arrays)
            if not each.clears:
                array = arrays[each.args.index(buffer)].view(np.ndarray)
                np.lib.stride_tricks.as_strided(array, (array.size + 1,))[offset] = 100

        return launch

    run_probe(gpu, kernel, launcher, probe)
    with pytest.raises(Exception, match="outputs are wrong"):
        run_probe(gpu, kernel, spoiling("gputune_arrivals", 0), probe)
    with pytest.raises(Exception, match="outside its buffer y"):
        run_probe(gpu, kernel, spoiling("y", -1), probe)


def test_after_a_crash_the_next_process_takes_another_kernel(standin):
    layer = gt.Dense((48, 64), (40, 64), "float16")
    right = "mma_8x8x4<TileA::K_MAJOR, TileB::K_MAJOR>("
    new_model(standin, "v100", (right, f"store((float*)8, 0.0f), {right}"))
    with pytest.raises(gt.Error, match=r"crashed in its check.*again"):
        gt.load(runner="cuda").prepare([layer])
    with pytest.raises(gt.Error, match="had failed before"):
        gt.load(runner="cuda").prepare([DENSE])
    import_cupy().cuda._spoilt.clear()
    assert "wmma" in replaced(lambda: called(gt.load(runner="cuda"), layer))
    called(gt.load(runner="cuda"), DENSE)


def test_a_full_gpu_is_no_verdict(standin):
    new_model(standin)
    standin(free=0, managed=0)
    with pytest.raises(gt.Error, match=r"could not be checked.*too little memory"):
        gt.load(runner="cuda").prepare([DENSE])
    standin(managed=2**30)
    gt.load(runner="cuda").prepare([DENSE])
    assert launches() == 1


def test_a_capture_is_told_and_stays_whole(cuda, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUTUNE_CACHE", str(tmp_path))
    cupy, lib, add = import_cupy(), gt.load(runner="cuda"), gt.BroadcastAdd((8,), (8,))
    x, y, stream = cupy.asarray(np.ones(8, np.float32)), cupy.empty((8,), np.float32), cupy.cuda.Stream()
    lib.prepare([add])
    with stream:
        stream.begin_capture()
        with pytest.raises(gt.Error, match=r"being captured.*lib.prepare"):
            lib.broadcast_add(x, x, "relu", out=y)
        lib.broadcast_add(x, x, out=y)
        stream.end_capture().launch()
        assert y.get().tolist() == [2] * 8


def test_pytorchs_capture_is_noticed(standin_torch, monkeypatch):
    import torch

    new_model(standin_torch)
    lib, x = gt.load(runner="cuda"), torch.ones(8)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(gt.Error, match="being captured"):
        lib.broadcast_add(x, x)
    assert launches() == 0


def test_a_users_kernel_is_held_to_its_reference(standin, tmp_path, monkeypatch):
    monkeypatch.setitem(BODIES, "also right", "if (i < 100) y[99 - i] = 2 * x[99 - i];")
    template = Scale("right", "also right")
    gt.tune(template, path := tmp_path / "r.h5", 2, runner="offline")
    new_model(standin, "v100", ("= 2 * x[i]", "= 3 * x[i]"))
    with pytest.warns(gt.CheckWarning, match="scale runs unchecked"):
        gt.load(path, "cuda").bind("scale")
    lib, x = gt.load(path, "cuda"), to_device("cuda", np.ones(100, np.float32))
    assert "also right" in replaced(lambda: lib.prepare([template]))
    assert lib.bind(template)(x).get().tolist() == [2] * 100
    with pytest.raises(gt.Error, match="no kernel is left for scale"):
        gt.load(path, "cuda").bind("scale")


@pytest.mark.parametrize(
    ("chain", "fault"),
    [
        (lambda net: net.Tanh(net.Log("x")), ("tanhf(", "atanf(")),
        (lambda net: net.Sqrt(net.Sub("x", 4.0)), ("sqrtf(", "7 + sqrtf(")),
        (lambda net: net.Where(net.Less("x", 0.0), -np.inf, "x"), ("-INFINITE)", "0)")),
        (lambda net: net.Cast(net.Exp("x"), to=7), ("expf(", "1 + expf(")),
    ],
)
def test_generated_kernels_are_checked(chain, fault, standin, tmp_path):
    net = Builder(x=[4, 8])
    path = net.save(tmp_path / "net.onnx", chain(net))
    new_model(standin, "v100", fault)
    with pytest.raises(gt.Error, match="no kernel is left for generated_"):
        gt.load(runner="cuda").model(path)


def test_a_gpu_may_round_its_functions_otherwise(standin, tmp_path):
    net = Builder(x=[64, 32], d=[32])
    path = net.save(tmp_path / "net.onnx", net.Sin(net.Div("x", net.Pow(1e4, "d"))))
    new_model(standin, "v100", ("powf(", "1.0000002f * powf("))
    gt.load(runner="cuda").model(path)
    assert launches() == 1


def test_a_float_saturates_on_its_way_to_an_integer(runner, tmp_path):
    net, x = Builder(x=[4]), np.float32([np.inf, -np.inf, -2.5, 2.5])
    path = net.save(tmp_path / "net.onnx", net.Cast("x", to=7), net.Cast("x", to=13))
    signed, unsigned = gt.load(runner=runner).model(path).run({"x": x})
    assert (signed.tolist(), unsigned.tolist()) == ([2**63 - 1, -(2**63), -2, 2], [2**64 - 1, 0, 0, 2])


def test_an_error_of_the_machine_is_no_verdict(standin, monkeypatch):
    def refuse(*args):
        raise import_cupy().cuda.runtime.CUDARuntimeError("cudaErrorNotSupported")

    new_model(standin)
    with monkeypatch.context() as patch, pytest.raises(gt.Error, match=r"could not be checked.*NotSupported"):
        patch.setattr(Gpu, "empty", refuse)
        gt.load(runner="cuda").prepare([DENSE])
    called(gt.load(runner="cuda"), DENSE)


def test_a_kernel_that_does_not_compile_gives_way(standin, monkeypatch):
    new_model(standin)
    render = BuiltInKernel.render

    def spoilt(self, config):
        kernel = render(self, config)
        return replace(kernel, source=kernel.source + "oops" * (config["variant"] == "volta"))

    monkeypatch.setattr(BuiltInKernel, "render", spoilt)
    assert "does not load" in replaced(lambda: called(gt.load(runner="cuda"), gt.Dense((48, 64), (40, 64), "float16")))
