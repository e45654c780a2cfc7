"""An export's C launcher: the files in c/, with the chosen prefix and this export's tables."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path

from gputune.core.errors import InputError
from gputune.core.kernel import CONSTANT
from gputune.core.ranges import in_c
from gputune.exports.c.check_tables import check_tables
from gputune.exports.c.model_tables import model_tables
from gputune.exports.c.text import array, data, row, string
from gputune.library.entry import Entry
from gputune.plan.plan import Plan

FOLDER = Path(__file__).parent


def launcher_files(
    entries: Sequence[Entry], prefix: str, plan: Plan | None = None, weights_file: bytes | None = None
) -> dict[str, bytes]:
    """With a plan, and the safetensors file of its weights, also the model's runtime and its examples."""
    if plan is not None and prefix in ("model_example", "generate_example"):
        raise InputError(f"prefix {prefix!r} is the name of the model's example")
    if prefix in ("cuda", "stdarg", "stdint", "stdio", "stdlib", "stddef", "string"):
        raise InputError(f"prefix {prefix!r} would hide the header {prefix}.h")

    def text(file: str) -> str:
        template = (FOLDER / file).read_text(encoding="utf-8")
        return re.sub("prefix|PREFIX", lambda match: prefix if match[0].islower() else prefix.upper(), template)

    files = {
        f"{prefix}.h": text("launcher.h"),
        f"{prefix}.c": text("launcher.c").replace("/* TABLES */", _tables(entries, prefix))
        + "\n"
        + text("check.c").replace("/* TABLES */", check_tables(entries)),
        "example.cpp": text("example.cpp"),
        "CMakeLists.txt": text("CMakeLists.txt"),
    }
    if plan is not None:
        assert weights_file is not None
        tables = model_tables(plan, entries, prefix, weights_file)
        runtime = (text(f"model_{part}.c") for part in ("open", "run"))
        files[f"{prefix}.c"] += "\n".join(["", text("model.c").replace("/* TABLES */", tables), *runtime])
        examples = ["model_example", *["generate_example"] * bool(plan.cache)]
        files["CMakeLists.txt"] += "\n" + text("model_target.txt").replace("EXAMPLES", " ".join(examples))
        files |= {f"{prefix}_model.h": text("model.h"), "model_example.h": text("model_example.h")}
        files |= {f"{name}.c": text(f"{name}.c") for name in examples}
    return {name: contents.encode() for name, contents in files.items()}


def _tables(entries: Sequence[Entry], prefix: str) -> str:
    kernels: list[str] = []
    buffers: list[str] = []
    launches: list[str] = []
    sizes: list[str] = []
    grids: list[str] = []
    scalars: list[str] = []
    constants: list[str] = []
    args: list[int] = []
    for entry in entries:
        assert entry.cubin is not None
        kernel = entry.kernel
        cubin = (len(entry.cubin), f"{zlib.crc32(entry.cubin)}UL")
        spans = (len(buffers), len(kernel.buffers), len(launches), len(kernel.launches), len(sizes), len(kernel.ranges))
        kernels.append(row(string(entry.name), *cubin, *spans, len(scalars), len(kernel.values)))
        numbers = {buffer.name: at for at, buffer in enumerate(kernel.buffers)}
        constants += [
            row(len(kernels) - 1, numbers[b.name], string(kernel.symbol(b.name))) for b in kernel.with_role(CONSTANT)
        ]
        for at, each in enumerate(kernel.values):
            numbers[each.name], bits = -1 - at, bytes.fromhex(each.bits)
            scalars.append(row(string(each.name), string(each.dtype), len(bits), data(bits)))
        sizes += [row(string(name), low, high) for name, low, high in kernel.ranges]
        places = {name: at for at, (name, _, _) in enumerate(kernel.ranges)}
        for b in kernel.buffers:
            buffers.append(
                row(string(b.name), string(b.dtype), f"{prefix}_{b.role}".upper(), f"{b.nbytes}u", b.alignment)
            )
        for launch in kernel.launches:
            shape = (row(*launch.grid), row(*launch.block), launch.shared_bytes)
            if launch.grid_formula:
                given = {name: f"sizes[{at}]" for name, at in places.items()}
                axes = (f"grid[{at}] = (unsigned)({in_c(one, given)});" for at, one in enumerate(launch.grid_formula))
                grids.append(f"    case {len(launches)}: {' '.join(axes)} break;\n")
            counts = (len(launch.args), len(launch.scalars))
            launches.append(
                row(
                    string(kernel.symbol(launch.entry)),
                    *shape,
                    int(launch.once),
                    int(launch.clears),
                    len(args),
                    *counts,
                )
            )
            args += [numbers[name] for name in launch.args]
            args += [places[name] for name, _ in launch.scalars]
    preferred = sorted(enumerate(entries), key=lambda pair: pair[1].preference)
    names = dict.fromkeys((name, index) for index, entry in preferred for name in (*entry.layers, entry.name))
    most_args = max([1, *(len(launch.args + launch.scalars) for entry in entries for launch in entry.kernel.launches)])
    return "\n\n".join(
        [
            f"enum {{ KERNEL_COUNT = {len(kernels)}, LAUNCH_COUNT = {len(launches)}, MOST_ARGS = {most_args} }};",
            array("kernel_info KERNELS", kernels, row('""', *[0] * 10)),
            array(f"{prefix}_scalar SCALARS", scalars, row('""', '""', 0, "NULL")),
            f"#define CONSTANT_COUNT {len(constants)}",
            *([array("constant_info CONSTANTS", constants, "")] if constants else []),
            array(f"{prefix}_buffer BUFFERS", buffers, row('""', '""', f"{prefix.upper()}_INPUT", 0, 1)),
            array(f"{prefix}_size SIZES", sizes, row("NULL", 0, 0)),
            array("launch_info LAUNCHES", launches, row('""', row(0), row(0), *[0] * 6)),
            f"static const int ARGS[] = {row(*args or [0])};",
            array("name_info NAMES", [row(string(name), index) for name, index in names], row('""', -1)),
            "static void fit_grid(int launch, const long long* sizes, unsigned* grid) {\n"
            f"    switch (launch) {{\n{''.join(grids)}    default: (void)sizes, (void)grid;\n    }}\n}}",
        ]
    )
