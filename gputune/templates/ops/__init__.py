"""The operators. Each is a Python file, a .cu file and a line here; one with several variants has a folder."""

from collections.abc import Mapping
from typing import Any

from gputune.core.errors import InputError, one_of
from gputune.core.workload import Workload
from gputune.templates.ops import attention, broadcast_add, conv2d, dense, group_norm, matmul, norm, pool2d

_REGISTERED: tuple[type[Workload], ...] = (
    dense.Dense,
    conv2d.Conv2d,
    broadcast_add.BroadcastAdd,
    pool2d.Pool2d,
    matmul.Matmul,
    attention.Attention,
    norm.Norm,
    dense.Projection,
    group_norm.GroupNorm,
)
OPERATORS = {operator.op: operator for operator in _REGISTERED}


def workload_from_dict(values: Mapping[str, Any]) -> Workload:
    arguments = dict(values)
    return OPERATORS[one_of("op", arguments.pop("op", None), OPERATORS)](**arguments)


def describe_workload(identity: Mapping[str, Any]) -> str:
    """Of a record's workload, which may also be a function, a user's kernel, or from a later gputune."""
    try:
        return workload_from_dict(identity).describe()
    except (InputError, TypeError):
        return str(identity["op"])
