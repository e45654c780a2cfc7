"""gputune: tunes CUDA kernels for the layers of a network.

The names in `__all__` are the public interface. Submodules are private.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from gputune.api.library import load as load
    from gputune.core.errors import Error as Error
    from gputune.core.kernel import Buffer as Buffer
    from gputune.core.kernel import Kernel as Kernel
    from gputune.core.kernel import Launch as Launch
    from gputune.core.ranges import Range as Range
    from gputune.core.space import Space as Space
    from gputune.exports.exporting import export as export
    from gputune.frontend import load_tasks as load_tasks
    from gputune.frontend.layers.writer import save_tasks as save_tasks
    from gputune.frontend.tuning import tune as tune
    from gputune.library.first_use import CheckWarning as CheckWarning
    from gputune.library.loader import UntunedWarning as UntunedWarning
    from gputune.library.quantized import quantize as quantize
    from gputune.rotor.chains import stages_from_records as stages_from_records
    from gputune.rotor.plan import Stage as Stage
    from gputune.rotor.plan import plan_checkpoints as plan_checkpoints
    from gputune.search.evolutionary import Evolutionary as Evolutionary
    from gputune.search.replay import ReplayFunc as ReplayFunc
    from gputune.search.replay import ReplayTrace as ReplayTrace
    from gputune.store.file import merge as merge
    from gputune.templates.ops.attention import Attention as Attention
    from gputune.templates.ops.broadcast_add import BroadcastAdd as BroadcastAdd
    from gputune.templates.ops.conv2d import Conv2d as Conv2d
    from gputune.templates.ops.dense import Dense as Dense
    from gputune.templates.ops.dense import Projection as Projection
    from gputune.templates.ops.group_norm import GroupNorm as GroupNorm
    from gputune.templates.ops.matmul import Matmul as Matmul
    from gputune.templates.ops.norm import Norm as Norm
    from gputune.templates.ops.pool2d import Pool2d as Pool2d
    from gputune.templates.source_kernel import SourceKernel as SourceKernel
    from gputune.templates.user import Template as Template
    from gputune.tuner.task import FunctionTask as FunctionTask
    from gputune.tuner.task import Task as Task
    from gputune.tuner.trials import load_trials as load_trials

# Imported on first use, so that a service which only calls kernels never loads the search.
_EXPORTS = {
    "rotor.chains": ("stages_from_records",),
    "exports.exporting": ("export",),
    "library.first_use": ("CheckWarning",),
    "api.library": ("load",),
    "library.loader": ("UntunedWarning",),
    "library.quantized": ("quantize",),
    "core.errors": ("Error",),
    "frontend": ("load_tasks",),
    "frontend.layers.writer": ("save_tasks",),
    "core.kernel": ("Buffer", "Kernel", "Launch"),
    "rotor.plan": ("Stage", "plan_checkpoints"),
    "search.evolutionary": ("Evolutionary",),
    "search.replay": ("ReplayFunc", "ReplayTrace"),
    "core.ranges": ("Range",),
    "core.space": ("Space",),
    "store.file": ("merge",),
    "tuner.task": ("FunctionTask", "Task"),
    "templates.user": ("Template",),
    "templates.source_kernel": ("SourceKernel",),
    "tuner.trials": ("load_trials",),
    "frontend.tuning": ("tune",),
    "templates.ops.broadcast_add": ("BroadcastAdd",),
    "templates.ops.conv2d": ("Conv2d",),
    "templates.ops.dense": ("Dense", "Projection"),
    "templates.ops.matmul": ("Matmul",),
    "templates.ops.attention": ("Attention",),
    "templates.ops.group_norm": ("GroupNorm",),
    "templates.ops.norm": ("Norm",),
    "templates.ops.pool2d": ("Pool2d",),
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'gputune' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"gputune.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
