"""A Plan as two files of an export: its description in JSON, and its weights as safetensors."""

import json
from collections.abc import Mapping
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy the names of its types)
import numpy as np

from gputune.core.errors import Error
from gputune.core.kernel import Kernel
from gputune.core.workload import Array
from gputune.plan.plan import Cache, Call, Held, Origin, Place, Plan, Port, Route

PLAN = "model.json"
WEIGHTS = "model.safetensors"
# Those that every release of safetensors knows. Any other type is stored as its bytes.
STORED_AS_THEY_ARE = frozenset(
    ["bool", "bfloat16", "float16", "float32", "float64"]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
)


def model_files(plan: Plan) -> dict[str, bytes]:
    try:
        from safetensors.numpy import save
    except ImportError as error:
        raise Error("exporting a model needs the safetensors package: pip install safetensors") from error

    described = {
        "sizes": plan.sizes,
        "inputs": list(map(_described, plan.inputs)),
        "outputs": list(map(_described, plan.outputs)),
        "kernels": sorted(plan.kernels),
        "weights": [{"dtype": weight.dtype.name, "shape": weight.shape} for weight in plan.weights],
        "packed": plan.packed,
        "setup": [call._asdict() for call in plan.setup],
        "zeroed_bytes": plan.zeroed_bytes,
        "checks": plan.checks,
        **({"cache": plan.cache._asdict()} if plan.cache else {}),
        **({"multiples": plan.multiples} if plan.multiples else {}),
        "routes": [
            route._asdict() | {"steps": [[call._asdict() for call in step] for step in route.steps]}
            for route in plan.routes
        ],
    }
    return {
        PLAN: json.dumps(described, default=int).encode() + b"\n",
        WEIGHTS: save({f"weight{number}": _stored(weight) for number, weight in enumerate(plan.weights)}),
    }


def _described(port: Port) -> dict[str, Any]:
    return {key: value for key, value in port._asdict().items() if value is not None}


def _stored(weight: Array) -> Array:
    weight = np.asarray(weight, order="C")
    return weight if weight.dtype.name in STORED_AS_THEY_ARE else weight.reshape(-1).view(np.uint8)


def weight_spans(file: bytes) -> list[range]:
    """Where each weight's bytes lie in the safetensors file."""
    start = 8 + int.from_bytes(file[:8], "little")
    header = json.loads(file[8:start])
    ends = (header[f"weight{number}"]["data_offsets"] for number in range(len(header)))
    return [range(start + begin, start + end) for begin, end in ends]


def read_plan(files: Mapping[str, bytes], kernels: Mapping[str, Kernel]) -> Plan:
    """Its weights are read-only views of the file's bytes, so they are never held twice."""
    plan, data = json.loads(files[PLAN]), memoryview(files[WEIGHTS])
    return Plan(
        sizes=_tuples(plan["sizes"]),
        inputs=tuple(Port(**port) for port in plan["inputs"]),
        outputs=tuple(Port(**port | {"counted": _tuples(port.get("counted"))}) for port in plan["outputs"]),
        routes=tuple(map(_route, plan["routes"])),
        kernels={name: kernels[name] for name in plan["kernels"]},
        weights=tuple(
            np.frombuffer(data[span.start : span.stop], weight["dtype"]).reshape(weight["shape"])
            for weight, span in zip(plan["weights"], weight_spans(files[WEIGHTS]), strict=True)
        ),
        packed=tuple(plan["packed"]),
        setup=tuple(map(_call, plan["setup"])),
        zeroed_bytes=plan["zeroed_bytes"],
        checks=tuple(plan["checks"]),
        cache=Cache(**plan["cache"]) if "cache" in plan else None,
        multiples=tuple(plan.get("multiples", ())),
    )


def _route(route: Mapping[str, Any]) -> Route:
    steps = tuple(tuple(map(_call, step)) for step in route["steps"])
    origins = tuple(
        Origin._make((*rest, tuple(map(Held._make, held)))) for *rest, held in _tuples(route.get("origins", []))
    )
    return Route(_tuples(route["bounds"]), _tuples(route["shapes"]), steps, route["arena_bytes"], origins)


def _call(call: Mapping[str, Any]) -> Call:
    places = tuple(place and Place(*place) for place in call["places"])
    return Call(call["kernel"], places, _tuples(call["sizes"]), call["repacks"])


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
