"""A T1 problem file becomes a SourceKernel."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from gputune.core.errors import InputError, one_of, shown
from gputune.core.json_file import Fields, parsed, read_text
from gputune.core.space import Config, Space
from gputune.frontend.kernel_tuner.arguments import Arguments, located
from gputune.frontend.kernel_tuner.expression import MANY_STEPS, Expression
from gputune.frontend.kernel_tuner.references import check_keywords
from gputune.templates.source_kernel import SourceKernel
from gputune.templates.user_source import split_flags

AXES = "XYZ"
IDLE_OPTION = re.compile(r"-O\d|--?std=c\+\+(03|11|14)")  # NVRTC always optimizes, and our headers need C++17


def read_problem(path: Path) -> SourceKernel:
    content = parsed(path, read_text(path))
    try:
        return _kernel(Fields(content), path.absolute().parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _kernel(file: Fields, folder: Path) -> SourceKernel:
    if "cache" in file or "results" in file:
        raise InputError("it holds results, and no problem to tune; give it as warm_start (--warm-start)")
    spec = file.part("KernelSpecification")
    if (language := spec.get("Language", str)).upper() != "CUDA":
        raise InputError(f"its Language is {shown(language)}, and gputune tunes only CUDA")
    space, default = _space(file.part("ConfigurationSpace"))
    block = _axes(spec.part("LocalSize"), space.knobs)
    options, include = split_flags(spec.get("CompilerOptions", list, default=()))
    names: dict[str, Any] = {knob: list(values) for knob, values in space.knobs.items()}
    names["ProblemSize"] = _listed(spec, "ProblemSize")
    grid = _grid(spec, space.knobs, block)
    arguments = Arguments(spec.parts("Arguments"), names, folder)
    return SourceKernel(
        located(folder, spec.get("KernelFile", str)).absolute(),
        spec.get("KernelName", str),
        space,
        arguments.passed,
        grid=_geometry("the grid", grid, space, default),
        block=_geometry("the block", block, space, default),
        include=[located(folder, each).absolute() for each in include],
        constants=arguments.constants,
        shared_bytes=spec.get("SharedMemory", int, default=0),
        default=default if default in space else None,
        flags=[option for option in options if not IDLE_OPTION.fullmatch(option)],
        **check_keywords(spec.parts("ReferenceArguments", ()), arguments),
    )


def _space(spec: Fields) -> tuple[Space, Config]:
    """With the knobs' defaults, which may break a condition."""
    knobs: dict[str, list[Any]] = {}
    default = {}
    for each in spec.parts("TuningParameters"):
        name, values = each.get("Name", str), each.get("Values", str, list)
        values = Expression(each.place("Values"), values, (), MANY_STEPS)({}) if isinstance(values, str) else values
        if not isinstance(values, list) or not values:
            raise InputError(f"{each.place('Values')} must give a list of values, not {shown(values)}")
        if name in knobs:
            raise InputError(f"two parameters are named {shown(name)}")
        knobs[name] = values
        default[name] = next((value for value in values if value == each.values.get("Default")), values[0])
    conditions = [
        Expression(each.place("Expression"), each.get("Expression", str), knobs).holds
        for each in spec.parts("Conditions", ())
    ]
    return Space(knobs, conditions), default


def _listed(spec: Fields, key: str) -> list[Any]:
    value = spec.get(key, list, int, str, default=[])
    return value if isinstance(value, list) else [value]


def _axes(spec: Fields, knobs: Collection[str]) -> list[str]:
    sizes = (spec.get(axis, str, int, default=... if axis == "X" else 1) for axis in AXES)
    return [Expression(spec.place(axis), str(size), knobs).spelt for axis, size in zip(AXES, sizes, strict=True)]


def _grid(spec: Fields, knobs: Collection[str], block: list[str]) -> list[str]:
    """An expression for each axis. Kernel Tuner goes by ProblemSize, so beside that GlobalSize is often a filler."""

    def terms(key: str) -> list[str]:
        return [Expression(spec.place(key), str(each), knobs).spelt for each in _listed(spec, key)]

    if sizes := terms("ProblemSize"):
        if len(sizes) > len(AXES):
            raise InputError(f"{spec.place('ProblemSize')} has more than three sizes")
        divisors = [
            terms(f"GridDiv{axis}") or [threads] for axis, threads in zip(AXES[: len(sizes)], block, strict=False)
        ]
    else:
        sizes, kind = _axes(spec.part("GlobalSize"), knobs), spec.get("GlobalSizeType", str, default="CUDA")
        if one_of(spec.place("GlobalSizeType"), kind, ("CUDA", "OpenCL", "Vulkan")) != "OpenCL":
            return sizes
        divisors = [[threads] for threads in block]
    products = [" * ".join(f"int({term})" for term in each) for each in divisors]
    return [f"ceil(int({size}) / ({product}))" for size, product in zip(sizes, products, strict=True)]


def _geometry(what: str, axes: list[str], space: Space, default: Config) -> Callable[[Config], Any]:
    text = "[" + ", ".join(f"int({size})" for size in axes) + "]"
    expression = Expression(what, text, space.knobs)
    if default in space:
        expression(default)  # so that a mistake shows at once
    return lambda config, text=text: expression(config)  # type: ignore[misc]  # the records follow that text
