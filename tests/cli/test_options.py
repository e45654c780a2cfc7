"""Flags with several values, and flags that are given twice."""

import json

import pytest
from support import ROOT

import gputune as gt
from gputune.cli import build_parser
from gputune.cli.options import parse_named_shape
from gputune.frontend.layers import networks


def counts(cli, *arguments):
    status, output, errors = cli("tasks", *arguments, "--json")
    assert (status, errors) == (0, "")
    return {json.dumps(task["workload"]): task["count"] for task in json.loads(output)["tasks"]}


@pytest.fixture
def tiny(monkeypatch):
    """A built-in network of one layer."""

    def layers(settings):
        yield gt.Task(gt.BroadcastAdd((settings.batch, 8), (8,)), name="add")

    monkeypatch.setitem(networks.NETWORKS, "tiny", networks.Network(layers, "layout", ()))


def test_lists_give_every_combination_once_for_each_source_that_takes_them(cli):
    sheet = ROOT / "examples/layers.csv"
    expected = counts(cli, sheet)
    for batch in (1, 8):
        for source, flag, values in (("resnet18", "--layout", "nchw nhwc"), ("bert_base", "--sequence", "16 48")):
            for value in values.split():
                for key, count in counts(cli, source, "--batch", batch, flag, value).items():
                    expected[key] = expected.get(key, 0) + count
    flags = ("--batch", "1, 8,1", "--layout", "nchw,NHWC", "--sequence", "16,48")
    assert counts(cli, sheet, "resnet18", "bert_base", *flags) == expected


def test_tf32_goes_to_the_float32_among_the_dtypes(cli):
    both = counts(cli, "resnet18", "--dtype", "fp32,half,float16", "--precision", "tf32")
    assert both == counts(cli, "resnet18", "--precision", "tf32") | counts(cli, "resnet18", "--dtype", "half")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch 1,", "not a whole number"),
        ("--batch 1,0", "at least 1"),
        ("--batch 1,024", "thousands"),
        ("--batch 8..1", "highest size must be a whole number of at least 8"),
        ("--batch 1..", "a range such as 1..8"),
        ("--weight-bits 3", "invalid choice"),
        ("--shape x=1..8x4", "--shape does not apply"),
        ("--dtype half,int4", "'int4' is not one of"),
        ("--dtype half,bfloat16 --precision tf32", "is for float32"),
        ("--sequence 1,2", "does not apply"),
        ("--layout nchw,nhwc --batch " + ",".join(map(str, range(1, 130))), "limit of 256"),
    ],
)
def test_a_bad_list_is_refused(cli, flags, message):
    status, _, errors = cli("tasks", "resnet18", *flags.split())
    assert status == 2 and message in errors


@pytest.mark.long
def test_each_command_takes_both_batch_sizes(cli, tiny, tmp_path):
    flags = ("--batch", "1,8", "--records", tmp_path / "r.h5")
    tuned = json.loads(cli("tune", "tiny", *flags, "--runner", "offline", "--trials", 2, "--json")[1])["tasks"]
    assert [task["workload"]["input"] for task in tuned if task["seconds"]] == [[1, 8], [8, 8]]
    table = cli("bench", "tiny", *flags, "--runner", "offline")[1]
    assert "add: broadcast_add 1x8" in table and "add: broadcast_add 8x8" in table

    status, _, errors = cli("inspect", "tiny", *flags, "--layer", "add")
    assert status == 2 and "2 different workloads" in errors and "--layer 2: broadcast_add 8x8" in errors
    [task] = json.loads(cli("inspect", "tiny", *flags, "--layer", 2, "--json")[1])["tasks"]
    assert task["workload"]["input"] == [8, 8]

    for batch, found in (("1,8", []), ("8", [[8, 8]])):
        output = cli("export", tmp_path / "r.h5", "-o", tmp_path / "k", "--for", "tiny", "--batch", batch, "--json")[1]
        kernels = json.loads(output)["kernels"]
        assert len(kernels) == 2 and [k["workload"]["input"] for k in kernels if "add" in k["layers"]] == found


def test_a_repeated_flag_adds_to_a_list_and_loses_no_value(cli):
    repeated = ("--batch", 1, "--batch=2,1", "--batch", 8, "--layout", "nchw", "--layout", "channels_last")
    assert counts(cli, "resnet18", *repeated) == counts(cli, "resnet18", "--batch", "1,2,8", "--layout", "nchw,nhwc")
    assert build_parser().parse_args(["tune", "x", "--devices", "0", "--devices", "2,0"]).devices == (0, 2)
    chain = ("plan-checkpoints", ROOT / "examples/chain.csv", "--budget", "14GiB")
    assert cli(*chain, "--budget", "14 GiB") == cli(*chain)
    for arguments, message in [
        ((*chain, "--budget", "15GiB"), "--budget: it takes one value"),
        (
            ("export", "a.h5", "--for", "resnet18", "--for", "resnet50", "-o", "a", "--output", "b"),
            "--output: it takes",
        ),
        (("tasks", "absent.onnx", "--shape", "x=1", "--shape", "x=2"), "--shape gives x two shapes"),
    ]:
        status, _, errors = cli(*arguments)
        assert status == 2 and message in errors


@pytest.mark.parametrize(
    ("suffix", "flags"),
    [
        *((suffix, flags) for suffix in ("csv", "py") for flags in ("--batch 8", "--dtype half", "--layout nhwc")),
        ("py", "--precision tf32"),
        ("py", "--weight-bits 4"),
    ],
)
def test_a_file_beside_a_network_does_not_pass_over_a_flag_that_its_layers_contradict(cli, tmp_path, suffix, flags):
    layers = [gt.Conv2d((1, 3, 8, 8), (4, 3, 3, 3)), gt.Dense((1, 8), (4, 8))]
    gt.save_tasks(layers, tmp_path / "net.csv")
    (tmp_path / "net.py").write_text(f"import gputune as gt\ntasks = gt.load_tasks({str(tmp_path / 'net.csv')!r})")
    status, _, errors = cli("tasks", "resnet18", tmp_path / f"net.{suffix}", *flags.split())
    assert status == 2 and f"{flags.split()[0]} cannot change" in errors


def test_an_option_that_would_change_no_layer_is_refused(cli, tmp_path):
    gt.save_tasks(gt.Conv2d((1, 3, 8, 8), (4, 3, 3, 3), dtype="float16"), conv := tmp_path / "conv.csv")
    gt.save_tasks(gt.Dense((1, 64), (4, 64), weight_bits=4, group=32), dense := tmp_path / "dense.csv")
    for source, options, message in [
        (conv, {"precision": "tf32"}, "precision would change nothing"),
        (conv, {"weight_bits": 4}, "weight_bits would change nothing"),
        ("resnet18", {"group": 128}, "give weight_bits too"),
        ("absent.py", {"group": 128}, "group does not apply"),
        (dense, {"weight_bits": 4}, "group 32, but the options ask for 4 and 128"),
    ]:
        with pytest.raises(gt.Error, match=message):
            gt.load_tasks(source, **options)
    assert gt.load_tasks(dense, weight_bits=4, group=32)[0].workload == gt.load_tasks(dense)[0].workload
    assert cli("tasks", conv, "--weight-bits", 4)[0] == 2
    assert cli("tasks", conv, "resnet18", "--weight-bits", 4, "--precision", "tf32")[0] == 0


def test_the_transformers_flags_reach_load_tasks(cli):
    flags = ["--sequence", "1..64", "--batch", "2..4", "--fused", "--weight-bits", "4", "--group", "64"]
    tasks = gt.load_tasks(
        "bert_base", sequence=gt.Range(1, 64), batch=gt.Range(2, 4), fused=True, weight_bits=4, group=64
    )
    assert counts(cli, "bert_base", *flags) == {json.dumps(task.workload.to_dict()): task.count for task in tasks}


def test_a_shape_may_have_ranges():
    assert parse_named_shape("input_ids=1..8x1..512") == ("input_ids", (gt.Range(1, 8), gt.Range(1, 512)))


@pytest.mark.long
@pytest.mark.parametrize("runner", ["offline", "cuda"])
def test_bench_and_inspect_go_through_a_ranges_pieces(cli, standin_torch, tmp_path, runner):
    (tmp_path / "net.csv").write_text("op,input,name,count\nrms_norm,3..8x16,norm,2")
    flags = (tmp_path / "net.csv", "--records", tmp_path / "r.h5", "--json")
    assert cli("tune", *flags, "--runner", runner, "--trials", 2)[0] == 0
    report = json.loads(cli("bench", *flags, "--runner", runner)[1])
    names = ["norm [3..4]", "norm [5..8]"]
    assert [row["name"] for row in report["tasks"] if row["tuned"] and (runner == "offline" or row["vendor"])] == names
    assert report["total"]["tuned"] == 2 * report["tasks"][1]["tuned"]
    for layer, shown in (("norm", names), (names[0], names[:1])):
        tasks = json.loads(cli("inspect", *flags, "--layer", layer)[1])["tasks"]
        assert [task["name"] for task in tasks if task["evidence"] != "default"] == shown
