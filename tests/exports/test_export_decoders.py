"""Exported decoders keep their cache on the device, in C and in Python."""

import shutil
import subprocess

import pytest
from c_model import DATA, CModel, cuda_include, emulator
from decoders import POSITIONS, Reference, optimum, summing
from support import ADD, assert_close

import gputune as gt

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")]
PROMPT, LENGTH = [5, 17, 40, 3, 29, 8, 11], 16


def every_size(plan):
    """Of a batch of the lowest size."""
    *batch, (_, _, most), _ = plan.sizes
    lowest = [low for _, low, _ in batch]
    return [(*lowest, new, past) for new in range(1, most + 1) for past in range(plan.cache.length - new + 1)]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    gt.tune(ADD, path := tmp_path_factory.mktemp("records") / "v100.h5", 1, runner="offline")
    return path


@pytest.fixture(scope="module")
def llama(records, tmp_path_factory):
    """The file, and its export's example."""
    path = optimum("llama", work := tmp_path_factory.mktemp("llama"))
    gt.export(records, work / "export", model=path, shapes={"input_ids": (1, gt.Range(1, 4))}, cache_length=LENGTH)
    return path, CModel(work / "export", work, sanitize=True, main=work / "export/generate_example.c")


def generate(example, *arguments):
    done = example.start(example.folder, *arguments, expected=every_size(example.plan))
    assert bool(done.returncode) == bool(done.stderr)
    return done.stderr or list(map(int, done.stdout.split()))


def test_the_example_generates_onnx_runtimes_tokens(llama):
    """The prompt takes two runs, and the last token fills the cache."""
    expected = Reference(llama[0]).greedy(PROMPT, count := LENGTH - len(PROMPT) + 1)
    assert len(set(expected)) > 3 and generate(llama[1], *PROMPT, "--tokens", count) == expected
    stopped = generate(llama[1], *PROMPT, "--tokens", count, "--stop", expected[2])
    assert stopped == expected[: expected.index(expected[2]) + 1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "usage: generate_example"),
        ((1, "two"), "two is not a whole number"),
        ((1, 2, "--tokens", LENGTH), "2 tokens and 16 more do not fit in a cache of 16"),
        ((48, "--tokens", 1), "indexes 48 rows, and got an index outside"),
    ],
)
def test_the_example_refuses_bad_input(llama, arguments, cause):
    assert cause in generate(llama[1], *arguments)


def test_python_runs_the_export(llama):
    model, reference = gt.load(llama[1].folder, "offline").model(), Reference(llama[0])
    assert (model.input_names, model.output_names) == (["input_ids", "attention_mask", "position_ids"], ["logits"])
    for ids in (PROMPT[:3], [1], [2, 3]):
        inputs, _, expected = reference.step(ids)
        assert_close(model.run(inputs)[0], expected[0])


@pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not installed")
def test_cmake_builds_the_example_without_warnings(llama, tmp_path):
    driver, include, folder = tmp_path / "libmock.so", cuda_include(), llama[1].folder
    subprocess.run(
        ["gcc", "-shared", "-fPIC", f"-I{include}", DATA / "mock_gpu.c", emulator(), "-o", driver], check=True
    )
    options = [f"-DCUDA_INCLUDE_DIR={include}", f"-DCUDA_DRIVER_LIBRARY={driver}"]
    options.append("-DCMAKE_C_FLAGS=-Wall -Wextra -Wpedantic -Wshadow -Werror")
    subprocess.run(["cmake", "-S", folder, "-B", tmp_path / "build", *options], check=True)
    subprocess.run(["cmake", "--build", tmp_path / "build", "--target", "gputune_generate_example"], check=True)
    example = CModel(folder, tmp_path)
    example.program = tmp_path / "build/gputune_generate_example"
    assert generate(example, 7, "--tokens", 4) == Reference(llama[0]).greedy([7], 4)


def test_a_context_runs_only_on_tokens_that_it_holds(records, cli, tmp_path):
    arguments = ("export", records, "-o", tmp_path / "export", "--model", summing(tmp_path / "summing.onnx"))
    assert "--cache-length" in cli(*arguments)[2]
    assert cli(*arguments, "--shape", "input_ids=2..3x1..4", "--cache-length", POSITIONS)[0] == 0
    steps = [
        ("2,1,1,1", "past is 1, but the context's cache holds 0 tokens"),
        ("2,4,0,1", "ok"),
        ("2,4,4,1", "ok"),
        ("3,1,8,1", "the cache holds a batch of 2, which a batch of 3 cannot continue"),
        ("2,4,13,1", "13 past and 4 new tokens do not fit in a cache of 16"),
        ("2,1,5,1", "ok"),
        ("2,1,7,1", "holds 6 tokens"),
        ("wait", "ok"),
        ("2,1,6,8", "ok"),
        ("2,1,7,1", "ok"),
        ("wait", "index outside"),
        ("2,1,7,1", "holds 6 tokens"),
        ("2,1,6,1", "ok"),
        ("wait", "ok"),
    ]
    program = CModel(tmp_path / "export", tmp_path, sanitize=True, main=DATA / "decoder_steps.c")
    done = program.start(program.folder, *(step for step, _ in steps), expected=every_size(program.plan))
    assert (done.returncode, done.stderr) == (0, "")
    for (step, outcome), line in zip(steps, done.stdout.splitlines(), strict=True):
        assert line.endswith(outcome), step
