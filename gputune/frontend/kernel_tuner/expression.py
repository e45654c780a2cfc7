"""A problem file's expressions. They are Python, of which only arithmetic is read, and nothing is run as code."""

import ast
import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from gputune.core.errors import InputError, shown

MOST_CHARACTERS = 100_000
MOST_BITS = 256
FEW_STEPS = 500  # for an expression that is worked out for each config or each element
MANY_STEPS = 300_000
REMEMBERED = 2**16

OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: operator.pow},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.LShift: operator.lshift, ast.RShift: operator.rshift},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.UAdd: operator.pos, ast.USub: operator.neg, ast.Invert: operator.invert, ast.Not: operator.not_},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.In: lambda item, items: item in items, ast.NotIn: lambda item, items: item not in items},
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    each.__name__: each
    for each in (abs, float, int, len, list, max, min, range, sorted, sum, math.ceil, math.floor, math.log2, math.sqrt)
}
SYNTAX = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.List, ast.Tuple, ast.Subscript, ast.ListComp)


class Expression:
    """Call it with the values of its `names`. `place` says where the file has it."""

    def __init__(self, place: str, text: str, names: Collection[str], steps: int = FEW_STEPS) -> None:
        self.place, self.text, self._steps = place, text.strip(), steps
        try:
            if len(text) > MOST_CHARACTERS:
                raise ValueError(f"it has more than {MOST_CHARACTERS:,} characters")
            self._tree = ast.parse(self.text, mode="eval").body
            _check(self._tree, set(names))
            self.spelt = ast.unparse(self._tree)  # on one line, and without comments
        except (SyntaxError, ValueError) as error:
            raise self._refusal(getattr(error, "msg", error)) from None
        except (RecursionError, MemoryError):
            raise self._refusal("it is nested too deeply") from None
        self._names = list({node.id for node in ast.walk(self._tree) if isinstance(node, ast.Name)} & set(names))
        self._verdicts: dict[tuple[Any, ...], bool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self.place, self.text, self._names, self._steps)

    def holds(self, config: Mapping[str, Any]) -> bool:
        """A condition reads few knobs, so a search asks about the same values again and again."""
        key = tuple([config[name] for name in self._names])
        if key not in self._verdicts:
            if len(self._verdicts) >= REMEMBERED:
                self._verdicts.clear()
            self._verdicts[key] = bool(self(config))
        return self._verdicts[key]

    def __call__(self, values: Mapping[str, Any]) -> Any:
        try:
            return _Evaluation(self._steps).value(self._tree, values)
        except (ArithmeticError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise self._refusal(error) from None

    def _refusal(self, cause: object) -> InputError:
        return InputError(f"cannot work out {self.place}, {shown(self.text)}: {cause}")


def _function(node: ast.expr) -> str:
    return ast.unparse(node).removeprefix("math.")


def _check(node: ast.AST, names: set[str]) -> None:
    """Of every branch, whether or not it would be taken."""
    parts = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
    match node:
        case ast.Constant(int() | float() | str()):
            pass
        case ast.Name(name):
            if name not in names:
                raise ValueError(f"the name {name} is unknown here")
        case ast.Call(function, arguments, []) if _function(function) in FUNCTIONS:
            parts = arguments
        case ast.ListComp(element, loops) if all(isinstance(loop.target, ast.Name) for loop in loops):
            parts = [element]
            for loop in loops:
                _check(loop.iter, names)
                names, parts = names | {ast.unparse(loop.target)}, parts + loop.ifs
        case ast.BinOp(op=ast.MatMult()) | ast.ListComp():
            raise ValueError(f"{shown(ast.unparse(node))} is not arithmetic")
        case ast.Compare(ops=tests) if any(type(test) not in OPERATORS for test in tests):
            raise ValueError("write == or != in place of `is`")
        case _ if not isinstance(node, SYNTAX):
            known = f"; the functions are {', '.join(FUNCTIONS)}" * isinstance(node, ast.Call)
            raise ValueError(f"{shown(ast.unparse(node))} is not arithmetic{known}")
    for part in parts:
        _check(part, names)


class _Evaluation:
    """Each node and each element of a list costs a step. Numbers are bounded and lists flat, so no step takes long."""

    def __init__(self, steps: int) -> None:
        self._most = self._left = steps

    def value(self, node: ast.expr, names: Mapping[str, Any]) -> Any:
        value = self._computed(node, names)
        if isinstance(value, list | range):
            self._spend(len(value[: self._most + 1]))
            value = list(value)
            if any(isinstance(item, list | np.ndarray) for item in value):
                raise ValueError("a list may hold only numbers and text")
        elif isinstance(value, int) and value.bit_length() > MOST_BITS:
            raise ValueError(f"a number has more than {MOST_BITS} bits")
        self._spend(1 + len(value) // 16 if isinstance(value, str) else 1)
        return value

    def _spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise ValueError(f"it takes more than {self._most:,} steps")

    def _computed(self, node: ast.expr, names: Mapping[str, Any]) -> Any:
        match node:
            case ast.Name():
                return names[node.id]
            case ast.Constant():
                return node.value
            case ast.BinOp():
                return self._binary(node.op, self.value(node.left, names), self.value(node.right, names))
            case ast.Compare():
                left = self.value(node.left, names)
                for test, other in zip(node.ops, node.comparators, strict=True):
                    result = OPERATORS[type(test)](left, left := self.value(other, names))
                    if other is node.comparators[-1] or not result:
                        return result
            case ast.BoolOp():
                for part in node.values:
                    result = self.value(part, names)
                    if part is node.values[-1] or bool(result) == isinstance(node.op, ast.Or):
                        return result
            case ast.UnaryOp():
                return OPERATORS[type(node.op)](self.value(node.operand, names))
            case ast.IfExp():
                if isinstance(holds := self.value(node.test, names), np.ndarray):
                    return np.where(holds, *(_number(self.value(each, names)) for each in (node.body, node.orelse)))
                return self.value(node.body if holds else node.orelse, names)
            case ast.List() | ast.Tuple():
                return [self.value(item, names) for item in node.elts]
            case ast.Subscript():
                if not isinstance(items := self.value(node.value, names), list):
                    raise TypeError(f"{ast.unparse(node.value)} is not a list")
                return items[self.value(node.slice, names)]
            case ast.Call():
                arguments = [self.value(each, names) for each in node.args]
                if any(isinstance(each, np.ndarray) for each in arguments):
                    raise ValueError("a generator cannot pass i to a function")
                return FUNCTIONS[_function(node.func)](*arguments)
            case ast.ListComp():
                return self._listed(node.elt, node.generators, names)
        raise AssertionError(node)

    def _listed(self, element: ast.expr, loops: list[ast.comprehension], names: Mapping[str, Any]) -> list[Any]:
        if not loops:
            return [self.value(element, names)]
        found, inner, name = [], dict(names), ast.unparse(loops[0].target)
        for inner[name] in self.value(loops[0].iter, names):
            if all(self.value(test, inner) for test in loops[0].ifs):
                found += self._listed(element, loops[1:], inner)
        return found

    def _binary(self, op: ast.operator, left: Any, right: Any) -> Any:
        if isinstance(op, ast.Add) and isinstance(left, list) and isinstance(right, list):
            return left + right
        if isinstance(op, ast.Pow | ast.LShift) and isinstance(right, int) and right > MOST_BITS:
            raise ValueError(f"an exponent or a shift is above {MOST_BITS}")
        return _number(OPERATORS[type(op)](_number(left), _number(right)))


def _number(value: Any) -> Any:
    if not isinstance(value, int | float | np.ndarray):
        raise TypeError(f"{shown(value)} is not a real number")
    return value
