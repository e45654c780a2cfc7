"""gpu_summary.py DIR SOURCE: turns gpu_check.py's folder into the docs' tables, and a record file to commit."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.gpu import estimates, standin
from gputune.core.wording import duration
from gputune.store import hdf5
from gputune.store.file import read_records
from gputune.store.table import Table
from gputune.templates.ops import describe_workload

UNMEASURED = "unmeasured"
TYPES = ("float32", "float16", "bfloat16", "tf32")
FIRST_USE = "{slowest_seconds:.2f} s at most, {total_seconds:.1f} s in all, {later_launches} launches later"


def kernels_right(output: dict[str, Any]) -> str:
    failed = dict.fromkeys(f"{k['op']} {k['variant']} {k['dtype']}" for k in output["kernels"] if k["failure"])
    return f"{output['right']} of {output['planned']}" + f"; not {', '.join(failed)}" * bool(failed)


def tokens(output: dict[str, Any]) -> str:
    return "; ".join(
        f"{name}: {each['tokens_a_second'] / each['eager']:.2f}× ({each['tokens_a_second']:.0f} a second, "
        f"{each['bandwidth']:.0%} of the bandwidth{'' if each['agrees'] else ', OTHER TOKENS'})"
        for name, each in output["models"].items()
    )


def ratios(output: dict[str, Any]) -> str:
    """Of a bench, or of a row of against_vendor.py."""
    if "absent" in output:
        return str(output["absent"])
    total = output["total"]
    if not total["tuned"] or not (baseline := output.get("baseline") or total["vendor"]):
        return UNMEASURED
    differs = total["stock"] and total["stock"] != total["vendor"] and "baseline" not in output
    stock = f"; {total['stock'] / total['tuned']:.2f}× with PyTorch's defaults" if differs else ""
    each = f"; by length {output['each']}" if "each" in output else ""
    untuned = output.get("untuned") or sum(task["tuned"] is None for task in output.get("tasks", ()))
    short = f"; {untuned} layers untuned" if untuned else ""
    return f"{baseline / total['tuned']:.2f}× ({duration(total['tuned'])}){stock}{each}{short}"


def of_a_copy(value: dict[str, Any]) -> str:
    return f"{value.get('median_of_a_copy')}× at the median, and {value.get('lowest_of_a_copy')}× at the lowest"


def rows(results: dict[str, Any], source: str) -> list[tuple[str, str, str, str]]:
    passed = {name for name, result in results.items() if result["verdict"] == "passed"}

    def measured(step: str, text: Any = ratios, tuning: str = "") -> str:
        """A step's last value sums it up. One that failed may still have printed it."""
        if step not in results:
            return UNMEASURED
        values = [value for value in results[step]["values"] if "workload" not in value]
        notes = [results[step]["verdict"]] * (step not in passed)
        notes += ["not fully tuned"] * bool(tuning and tuning not in passed)
        return ", ".join([*map(text, values[-1:]), *notes])

    def over_float32(step: str) -> str:
        totals = [value["total"] for value in results.get("dense-float32", {}).get("values", ()) if "total" in value]
        if not (totals and totals[-1]["vendor"]):
            return UNMEASURED
        return measured(step, lambda output: ratios(output | {"baseline": totals[-1]["vendor"]}))

    def tuning(step: str) -> str:
        return measured(
            step, lambda _: f"{results[step]['trials']:,} trials in {results[step]['seconds'] / 60:.1f} min"
        )

    def over(*others: str, ours: str = "patched") -> Any:
        return lambda times: "; ".join(
            f"{min(times[other][mode] for other in others if other in times) / seconds:.2f}× {mode}"
            for mode, seconds in times[ours].items()
        )

    found = []
    for batch, aim in ((1, "1.3×"), (32, "1.0×")):
        figures = {
            **{f"resnet50's dearest layers, {dtype}": measured(f"dearest-{batch}-{dtype}") for dtype in TYPES[:2]},
            **({f"{source} float32, tuned for 2 minutes": measured("bench")} if batch == 1 else {}),
            f"{source} float32": measured(f"bench-{batch}", tuning=f"tuning-{batch}"),
            **{
                f"{network} {dtype}": measured(f"{network}-{batch}-{dtype}")
                for network in ("resnet50", "mobilenet_v2")
                for dtype in TYPES
                if (network, dtype) != ("resnet50", "float32")
            },
        }
        found += [(f"{what}, batch {batch}", "cuDNN's best call and layout", aim, f) for what, f in figures.items()]
    return [
        ("kernels of every variant", "the reference", "all right", measured("doctor-kernels", kernels_right)),
        (
            f"first use of {source}'s layers",
            "the clock",
            "1 s each, 10 s in all, no launch later",
            measured("first-use", FIRST_USE.format_map),
        ),
        *found,
        ("dense 4096³ float32", "cuBLAS with TF32 off", "0.95× on a V100", measured("dense-float32")),
        ("dense 4096³ float16", "cuBLAS", "1.0× on a V100, 0.6× on Hopper", measured("dense-float16")),
        ("dense 4096³ bfloat16", "cuBLAS", "0.9× on an A100, 0.6× on Hopper", measured("dense-bfloat16")),
        ("dense 4096³ bfloat16", "cuBLAS's float32", "4× on a V100", over_float32("dense-bfloat16")),
        ("dense 4096³ split", "cuBLAS with TF32 off", "1.8× on a V100", measured("dense-split")),
        ("dense 4096³ tf32", "cuBLAS with TF32 on", "0.9× on an A100, 0.6× on Hopper", measured("dense-tf32")),
        ("ResNet-50's two poolings, batch 32", "PyTorch's best call and layout", "1.0×", measured("pooling")),
        ("dense with at most 16 rows", "a device copy's bandwidth", "0.85×", measured("copy-dense")),
        ("dense with 4-bit weights and 1 to 16 rows", "a device copy's bandwidth", "0.9×", measured("copy-4-bit")),
        ("causal attention in bfloat16", "PyTorch's best", "3× on a V100", measured("attention-bfloat16")),
        ("a broadcast-add of 256 MB", "a device copy's bandwidth", "0.95×", measured("copy-add")),
        *(
            (f"{name}, 12 heads of 64", "PyTorch's best", "1.3× on a V100, 0.8× on an A100", measured(name))
            for name in ("attention", "attention-causal")
        ),
        ("one query over 4,096 keys", "a device copy's bandwidth", "0.8×", measured("copy-decode")),
        ("the norms and softmax", "a device copy's bandwidth", "0.8×", measured("copy-norms")),
        ("group norm with SiLU", "PyTorch", "none", measured("group-norm")),
        ("the generated kernels", "a device copy's bandwidth", "0.85×", measured("between-layers", of_a_copy)),
        ("dense 1×4096×4096, 4 bits", "our own float16 kernel", "3×", measured("4-bit")),
        ("a patched BERT-base, float16", "eager PyTorch", "1.5× under a CUDA graph", measured("bert", over("eager"))),
        *(
            (f"{name} patched on live weights", "eager PyTorch", "1.0×", measured(step, over("eager", ours="live")))
            for name, step in (("resnet50", "patch"), ("BERT-base", "bert"))
        ),
        *(
            (f"a decoder's tokens, {kernels}", "eager PyTorch", "5× at 135M, 1.3× at 8B", measured(step, tokens))
            for kernels, step in (("on default kernels", "decoder"), ("tuned", "tuned-decoder"))
        ),
        (
            "any size within a range",
            "a kernel tuned for that size",
            "0.9×",
            measured("ranges", lambda found: f"{found['mean']:.2f}× on average, {found['worst']:.2f}× at worst"),
        ),
        (
            "a patched resnet50, batch 1",
            "the module that it came from",
            "1.0×",
            measured("patch", over("eager")),
        ),
        (
            "a patched resnet50, batch 1",
            "the better of that and `torch.compile`",
            "1.3× under a CUDA graph",
            measured("compiled-resnet50", over("eager", "compiled"), "tuning-1"),
        ),
        *(
            (
                f"an exported {name} from C, float16",
                "the better of eager PyTorch and `torch.compile`",
                "1.3× under a CUDA graph",
                measured(f"c-{name}", over("eager", "compiled", ours="exported")),
            )
            for name in ("resnet50", "bert")
        ),
        *(
            (f"tuning {source}, batch {batch}", "the clock", "10 min on 16 cores", tuning(f"tuning-{batch}"))
            for batch in (1, 32)
        ),
    ]


def layer_rows(results: dict[str, Any]) -> list[tuple[str, ...]]:
    """Also those of steps that were stopped midway."""
    values = (value for result in results.values() for value in result["values"])
    layers = [each for value in values for each in value.get("tasks", [value]) if "vendor" in each]
    return [
        (
            describe_workload(layer["workload"]),
            *(duration(layer[column]) for column in ("default", "tuned", "vendor")),
            f"{layer['vendor'] / layer['tuned']:.2f}×" if layer["vendor"] and layer["tuned"] else "-",
            " ".join(layer["note"].split()),
        )
        for layer in {describe_workload(layer["workload"]): layer for layer in layers}.values()
    ]


def main(folder: Path, source: str) -> None:
    saved, path, device, estimated = folder / "results.json", folder / "records.h5", "no GPU", []
    if path.exists() and len(table := read_records(path)):
        # Without the host's name and the GPU's UUID, which are nobody else's business.
        records = [replace(table.record(row), host="", gpu_uuid="") for row in range(len(table))]
        device, estimated = records[-1].device, estimates.rows(path)
        (folder / "records.h5.lock").unlink(missing_ok=True)
        if device != standin.NAME:
            (folder / "records").mkdir(exist_ok=True)
            (folder / "records" / f"{records[-1].target}.h5").write_bytes(hdf5.encode(Table.of(records)))
    results = json.loads(saved.read_text()) if saved.exists() else {}
    figures = [row for row in rows(results, source) if row[-1] != UNMEASURED]
    text = "\n".join(
        (
            f"On {device}" + ". The sizes are smaller than these rows say" * (device == standin.NAME) + ".\n",
            estimates.markdown(("layer", "default", "tuned", "vendor", "speed-up", "note"), layer_rows(results)),
            estimates.markdown(estimates.HEAD, estimated),
            estimates.markdown(("work", "against", "aim", f"on {device}"), figures),
        )
    )
    (folder / "table.md").write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
