"""How an expansion is registered and called, and what it gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gputune.graph.builder import Builder
from gputune.graph.ir import Node


class Unsupported(Exception):
    """Why gputune cannot run a node that is well formed."""


class Counted(NamedTuple):
    """A value that is padded along an axis. `length` is an int64 with no axes, which holds the real length."""

    name: str
    axis: int
    length: str


Result = str | Counted


@dataclass(frozen=True)
class Call:
    to: Builder
    node: Node
    dtype: str | None  # of its first result
    numbers: Callable[[str], Any]  # those of a value that constants and shapes decide, and otherwise None

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.node.attributes.get(attribute, default)


# Each is a function of a Call and its inputs' names, with "" for one that is left out.
EXPANSIONS: dict[str, Callable[..., Result | Sequence[Result]]] = {}


def expansion(*ops: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(expand: Callable[..., Any]) -> Callable[..., Any]:
        EXPANSIONS.update(dict.fromkeys(ops, expand))
        return expand

    return register
