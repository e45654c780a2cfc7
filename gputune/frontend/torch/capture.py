"""Takes a graph from torch.compile, and gives it to the lowering at given sizes, with its weights in place."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._subclasses import FakeTensorMode
from torch.export import exported_program

from gputune.frontend.torch.fast_paths import spell_out_fast_paths
from gputune.frontend.torch.lowering import SYMBOLIC, VARIES, Traced, lower, mutates
from gputune.frontend.torch.sizes import Sizes, Symbols, expression, tie_alike_sizes


class Captured:
    """A graph of functional ATen operators. Weights are among its arguments, so it may serve several modules."""

    def __init__(self, module: Any, static: Sequence[int]) -> None:
        self.module = module
        self.inputs = module.graph.find_nodes(op="placeholder")
        self.symbols = Symbols(module.graph)
        # Its parameters and buffers. One that it writes to is no constant.
        self.weights = [
            index
            for index in static
            if isinstance(value := self.inputs[index].meta.get("val"), torch.Tensor)
            and all(expression(size) is None for size in value.shape)
            and not any(map(mutates, self.inputs[index].users))
        ]

    def copy(self, weights: Mapping[int, Any] | None = None) -> tuple[Any, torch.nn.Module]:
        """Of the graph, with the same names; and what holds its constants. `weights` become such."""
        graph, root = torch.fx.Graph(), torch.nn.Module()
        copies: dict[Any, Any] = {}
        fixed = {self.inputs[index]: tensor for index, tensor in (weights or {}).items()}
        for node in self.module.graph.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node in fixed:
                copies[node].op = "get_attr"
                setattr(root, node.target, fixed[node].detach())
            elif node.op == "get_attr":
                setattr(root, node.target, getattr(self.module, node.target))
        return graph, root

    def at(self, sizes: Sizes, weights: Mapping[int, Any], unknown: Collection[Any] = ()) -> Traced:
        """Values with a length that is `unknown`, or that depends on the data, have no shape in it."""
        graph, root = self.copy(weights)
        known, fake = set(self.symbols.lengths) - set(unknown), FakeTensorMode()
        value_of = functools.cache(lambda formula: self.symbols.value(formula, sizes))

        def number(size: Any) -> int:
            return int(size if expression(size) is None else value_of(expression(size)))

        def settled(tensor: Any) -> Any:
            lengths = {each for each in map(expression, tensor.shape) if each is not None}
            steps = [each for each in map(expression, tensor.stride()) if each is not None]
            if not lengths <= known or not all(map(self.symbols.settles, steps)):
                return None
            if not lengths and not steps:
                return tensor
            with fake:
                shape, strides = ([*map(number, each)] for each in (tensor.shape, tensor.stride()))
                return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)

        for node in graph.nodes if self.symbols.lengths or self._depends_on_data else ():
            value = node.meta.get("val")
            if isinstance(value, torch.SymInt) and self.symbols.settles(value.node.expr):
                for user in list(node.users):
                    user.args, user.kwargs = torch.fx.node.map_arg(
                        (user.args, user.kwargs),
                        lambda arg, node=node: number(node.meta["val"]) if arg is node else arg,
                    )
                    user.meta[VARIES] = True
                graph.erase_node(node)
                continue
            node.meta["val"] = torch.utils._pytree.tree_map_only(torch.Tensor, settled, value)
            if isinstance(value, torch.Tensor) and node.meta["val"] is not value:
                node.meta[SYMBOLIC] = (
                    "image" if any(expression(size) is not None for size in value.shape[-2:]) else True
                )
        return lower(graph, root)

    @functools.cached_property
    def _depends_on_data(self) -> bool:
        return any(node.meta.get("unbacked_bindings") for node in self.module.graph.nodes)


def capture(module: Any, inputs: Sequence[Any], prepare: Callable[[Captured], Callable[..., Any]]) -> Any:
    """The body of a torch.compile back end. `prepare` gives what is to run in the captured graph's place."""

    def compiler(functional: Any, examples: Any) -> Any:
        tie_alike_sizes(examples)
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        return make_boxed_func(prepare(Captured(functional, static)))

    spell_out_fast_paths(module)
    # As in torch.export, operators such as linear and attention stay whole, and are not taken down to one device's.
    whole, _ = exported_program._split_decomp_table_to_cia_and_python_decomp({})
    with exported_program._override_composite_implicit_decomp(whole):
        return aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)(module, inputs)


def needs_gradients(module: Any, inputs: Sequence[Any]) -> bool:
    values = [*inputs, *(node.meta.get("example_value") for node in module.graph.nodes)]
    enabled = torch.is_grad_enabled() or any(
        node.target is torch._C._set_grad_enabled and node.args[0] for node in module.graph.nodes
    )
    return enabled and any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)
