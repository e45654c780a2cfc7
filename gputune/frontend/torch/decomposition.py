"""Lets PyTorch spell out the operators that are only a few of those that we translate."""

import contextlib
import functools
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import make_fx

from gputune.frontend.torch.operators import TRANSLATIONS, op_name

PARTS = "gputune_parts"  # in a node's `meta`: a module of its input nodes that computes it
DECOMPOSED = frozenset(
    """
    addcdiv addcmul adaptive_avg_pool1d adaptive_max_pool1d avg_pool1d baddbmm celu channel_shuffle cosine_similarity
    diff dot einsum elu glu hardshrink isfinite lerp linalg_norm linalg_vector_norm log_sigmoid max_pool1d mv nan_to_num
    norm outer pixel_shuffle pixel_unshuffle prelu repeat_interleave roll selu softplus softshrink square stack std
    take_along_dim tensordot threshold tile upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _weight_norm
    """.split()  # noqa: SIM905
)


def attach_decompositions(graph: Any) -> None:
    """While PyTorch still collects guards, as a decomposition may look at sizes."""
    for node in (node for node in graph.nodes if op_name(node) in DECOMPOSED):

        def compute(*values: Any, node: Any = node) -> Any:
            given = dict(zip(node.all_input_nodes, values, strict=True))
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
            return node.target(*args, **kwargs)

        trace = make_fx(compute, _decompositions(), "symbolic", _allow_non_fake_inputs=True)
        with contextlib.suppress(RuntimeError, AssertionError, TypeError), torch.no_grad():  # it stays with PyTorch
            node.meta[PARTS] = trace(*(source.meta.get("val") for source in node.all_input_nodes))
            node.meta[PARTS].graph.eliminate_dead_code()


@functools.cache
def _decompositions() -> dict[Any, Any]:
    names = ((op, getattr(op, "overloadpacket", op).__name__) for op in decomposition_table)
    return {op: decomposition_table[op] for op, name in names if name not in TRANSLATIONS}
