"""Takes a graph from torch.compile, as functional ATen operators."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.export import exported_program

from gputune.core.symbols import Scope
from gputune.frontend.torch.decomposition import attach_decompositions
from gputune.frontend.torch.fast_paths import spell_out_fast_paths
from gputune.frontend.torch.lowering import Traced, escapes, mutates
from gputune.frontend.torch.sizes import Symbols, is_symbolic, tie_alike_sizes

aten = torch.ops.aten
IN_PLACE = {aten.index_copy.default: aten.index_copy_.default, aten.index_put.default: aten.index_put_.default}


class Captured:
    """Weights are among its arguments, so it may serve several modules."""

    def __init__(self, module: Any, static: Sequence[int]) -> None:
        _update_in_place(module)
        self.module = module
        self.inputs = module.graph.find_nodes(op="placeholder")
        self.symbols = Symbols(module.graph)
        # Its parameters and buffers. One that it writes to is no weight.
        self.weights = [
            index
            for index in static
            if isinstance(value := self.inputs[index].meta.get("val"), torch.Tensor)
            and not any(is_symbolic(size) and size.node.expr.free_symbols for size in value.shape)
            and not any(mutates(user) and user.args[0] is self.inputs[index] for user in self.inputs[index].users)
        ]

    def lowered(self, scope: Scope, weights: Mapping[int, Any], device: Any = None) -> Traced:
        symbols = dict(zip(self.symbols.sources, scope.sizes, strict=True))
        return Traced(self.module, scope, symbols, {self.inputs[at]: tensor for at, tensor in weights.items()}, device)


def capture(module: Any, inputs: Sequence[Any], prepare: Callable[[Captured], Callable[..., Any]]) -> Any:
    """The body of a torch.compile back end. `prepare` gives what is to run in the captured graph's place."""
    graphs = []

    def compiler(functional: Any, examples: Any) -> Any:
        tie_alike_sizes(examples)
        graphs.append(functional.graph)
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        return make_boxed_func(prepare(Captured(functional, static)))

    spell_out_fast_paths(module)
    for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False):
        # Other tensors with a fixed address, such as a static cache's, are data.
        if not isinstance(value, torch.nn.Parameter) and "_buffers_" not in node.name:
            node.meta.get("tensor_dict", {}).pop("_dynamo_static_input_type", None)
    # As in torch.export, operators such as linear and attention stay whole, and are not taken down to one device's.
    whole, _ = exported_program._split_decomp_table_to_cia_and_python_decomp({})
    with exported_program._override_composite_implicit_decomp(whole):
        compiled = aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)(module, inputs)
    for graph in graphs:
        attach_decompositions(graph)
    return compiled


def _update_in_place(module: Any) -> None:
    """Tracing turns a write to a few rows of an input, such as a static cache, into two copies of all of it."""
    for back in module.graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, update = back.args[:2]
        if update.target in IN_PLACE and update.args[0] is target and set(target.users) == {update, back}:
            others = [user for user in update.users if user is not back]
            if (
                not back.users
                and torch.utils._pytree.tree_leaves(update.args).count(target) == 1
                and not escapes(others)
            ):
                update.target = IN_PLACE[update.target]
                module.graph.erase_node(back)
    module.recompile()


def needs_gradients(module: Any, inputs: Sequence[Any]) -> bool:
    values = [*inputs, *(node.meta.get("example_value") for node in module.graph.nodes)]
    enabled = torch.is_grad_enabled() or any(
        node.target is torch._C._set_grad_enabled and node.args[0] for node in module.graph.nodes
    )
    return enabled and any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)
