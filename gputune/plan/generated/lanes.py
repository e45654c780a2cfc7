"""Rewrites the statements for one element into those for several, the lanes, which share their indices and loads.

Each bit of a lane's number is followed through the statements. A variable either does not depend on it, or has it as a
binary digit at a known step, or depends on it in some other way. Lanes at steps of 1, 2, 4 and so on load one pack.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from gputune.core.symbols import Dim, divides, formula
from gputune.plan.generated.code import Code, Digit, Joined

# By bit. Setting the bit adds the step, and (value // step) % 2 is that bit. None stands for any other dependence.
Steps = Mapping[int, Dim | None]

WIDEST = 16  # bytes in an access
NAME = re.compile(r"\b(?:[vi]\d+|own)\b")
DECLARATION = re.compile(r"(const )?([\w ]+) (v\d+) = (.*);")
KNOWN = re.compile(rf"{DECLARATION.pattern}|v\d+ = .*;|(if|else|for) .*{{|}}")
LOAD = re.compile(r"(?:[\w<>, ]+::value\()?(?P<load>load<(?P<type>[\w ]+)>\((?P<buffer>x\d+) \+ (?P<index>\w+)\))\)?")
SHARED_LOOP = re.compile(r"for \(index_t (i\d+) = member; (.*); \1 \+= TEAM\) {")
SHIFTS = (re.compile(r"(?P<by>\d+) \+ (?P<name>\w+) \* 1"), re.compile(r"(?P<name>\w+) [-+] (?P<by>-?\d+)"))
EDGES = (re.compile(r"(\w+) < (\d+)"), re.compile(r"within\((\w+), (\d+)\)"))


def is_step(step: Dim | None, size: Dim) -> bool:
    """With no guard."""
    return step is not None and formula(step) == formula(size)


def can_rewrite(code: Code) -> bool:
    return all(KNOWN.fullmatch(line.strip()) for line in code.lines)


def run_of(count: int, step: Dim = 1, first_bit: int = 0) -> dict[int, Dim]:
    """The steps of so many lanes in a row."""
    return {first_bit + bit: step * 2**bit for bit in range(count.bit_length() - 1)}


class Lanes:
    """With a `span` of 1 nothing is proved, and the steps only say where an index usually moves."""

    def __init__(self, code: Code, span: int = 2) -> None:
        self._code, self._span = code, span
        self._steps: dict[str, Steps] = {}
        self._itemsizes = {name: code.itemsizes.get(storage, 0) for storage, (name, _) in code.parameters.items()}
        self.loads: list[tuple[str, Steps]] = []  # each one's buffer, and the steps of its index

    def follow(self, own: Steps) -> "Lanes":
        """Finds the loads' steps alone."""
        self._steps["own"] = own
        for found in filter(None, (DECLARATION.fullmatch(line.strip()) for line in self._code.lines)):
            self._steps[found[3]] = self._steps_of(found[3], found[4])
            if load := LOAD.fullmatch(found[4]):
                self.loads.append((load["buffer"], self._of(load["index"])))
        return self

    def over_results(self, own: Steps) -> list[str]:
        """The first lane's element is `start`."""
        return [*self._counted("own", own, "start"), *self._rewritten(self._code.lines, _mask(own), 1)]

    def over_terms(self, count: int) -> list[str]:
        """The lanes are neighbouring terms of each sum that a team shares."""
        return list(self._rewritten(self._code.lines, 0, count))

    def in_lane(self, text: str) -> str:
        return NAME.sub(lambda m: f"{m[0]}[lane & {mask}]" if (mask := _mask(self._of(m[0]))) else m[0], text)

    def _rewritten(self, lines: Sequence[str], live: int, terms: int) -> Iterator[str]:
        at = 0
        while at < len(lines):
            line, end = lines[at].strip(), _end_of(lines, at)
            if found := DECLARATION.fullmatch(line):
                yield from self._declared(found, live)
            elif not line.endswith("{"):
                yield f"EACH({live}) {self.in_lane(line)}"
            elif terms > 1 and (loop := SHARED_LOOP.fullmatch(line)):
                test = loop[2].replace(loop[1], "term")
                yield f'_Pragma("unroll 4") for (index_t term = member * {terms}; {test}; term += TEAM * {terms}) {{'
                inside = [*self._counted(loop[1], run_of(terms), "term")]
                yield from _indented([*inside, *self._rewritten(lines[at + 1 : end - 1], terms - 1, 1)])
                yield "}"
            elif self._parts_ways(line):
                end = _end_of(lines, end) if lines[end:] and lines[end].strip() == "else {" else end
                yield from (f"EACH({live}) {{", *_indented([self.in_lane(each) for each in lines[at:end]]), "}")
            else:
                yield '_Pragma("unroll 4") ' * line.startswith("for") + self.in_lane(line)
                yield from (*_indented(list(self._rewritten(lines[at + 1 : end - 1], live, terms))), "}")
            at = end

    def _declared(self, declaration: re.Match[str], live: int) -> Iterator[str]:
        const, c_type, name, expression = declaration.groups()
        every = dict.fromkeys(range(live.bit_length()))
        steps = self._steps[name] = self._steps_of(name, expression) if const else every
        mask, value = _mask(steps), self.in_lane(expression)
        if not mask:
            yield f"{const or ''}{c_type} {name} = {value};"
            return
        if all(step is not None for step in steps.values()):
            yield from self._counted(name, steps, value)
            return
        if (load := LOAD.fullmatch(expression)) and (bits := self._packed_bits(load["buffer"], load["index"])):
            pack, rest = f"Pack<{load['type']}, {2 ** len(bits)}>", mask & ~_mask(dict.fromkeys(bits))
            yield f"{pack} {name}_packs[{rest + 1}];"
            yield f"EACH({rest}) {name}_packs[lane] = load<{pack}>({load['buffer']} + {self.in_lane(load['index'])});"
            place = _offset({bit: 2**at for at, bit in enumerate(bits)})
            value = expression.replace(load["load"], f"{name}_packs[lane & {rest}].get({place})")
        yield f"{c_type} {name}[{mask + 1}];"
        yield f"EACH({mask}) {name}[lane] = {value};"

    def _counted(self, name: str, steps: Steps, first: str) -> Iterator[str]:
        self._steps[name] = steps
        if not steps:
            yield f"const index_t {name} = {first};"
            return
        yield f"index_t {name}[{_mask(steps) + 1}] = {{index_t({first})}};"
        yield f"EACH({_mask(steps)}) {name}[lane] = {name}[0] + {_offset(steps)};"

    def _packed_bits(self, buffer: str, index: str) -> list[int]:
        bits: list[int] = []
        while 0 < self._itemsizes[buffer] * 2 ** len(bits) < WIDEST:
            if not (found := [bit for bit, step in self._of(index).items() if is_step(step, 2 ** len(bits))]):
                break
            bits.append(found[0])
        return bits

    def _parts_ways(self, opening: str) -> bool:
        """Whether the lanes may disagree on a branch or a loop."""
        for test in opening.removeprefix("if (").removesuffix(") {").split(" && "):
            edge = next(filter(None, (pattern.fullmatch(test) for pattern in EDGES)), None)
            steps = self._of(edge[1] if edge else test).values()
            if not all(edge and self._fits(step, int(edge[2])) for step in steps):
                return True
        return False

    def _of(self, text: str) -> Steps:
        if text in self._steps:
            return self._steps[text]
        return {bit: None for name in NAME.findall(text) for bit in self._steps.get(name, ())}

    def _fits(self, step: Dim | None, size: Dim) -> bool:
        """Whether the bit's digit lies wholly below a multiple of the size."""
        return step is not None and divides(self._span * step, size)

    def _steps_of(self, name: str, expression: str) -> Steps:
        origin = self._code.origins.get(name)
        if isinstance(origin, Digit):
            return dict(self._in_digit(origin))
        if isinstance(origin, Joined):
            return self._in_joined(origin)
        if shift := next(filter(None, (pattern.fullmatch(expression) for pattern in SHIFTS)), None):
            return {bit: s if self._fits(s, int(shift["by"])) else None for bit, s in self._of(shift["name"]).items()}
        return dict.fromkeys(self._of(expression))

    def _in_joined(self, joined: Joined) -> Steps:
        """Neighbouring digits of one number count as one, so lanes may run on from an image's row into the next."""
        origins, (high, size, low) = self._code.origins, joined
        steps, digit = self._of(low), origins.get(low)
        while isinstance(digit, Digit) and is_step(digit.size, size) and isinstance(outer := origins.get(high), Joined):
            upper = origins.get(outer.low)
            if (
                not isinstance(upper, Digit)
                or upper.number != digit.number
                or not is_step(upper.below, digit.below * size)
            ):
                break
            if upper.size is not None and not is_step(upper.size, outer.size):
                break
            high, size = outer.high, size * outer.size
            steps = dict(self._in_digit(digit := digit._replace(size=size)))
        above = {bit: None if step is None else step * size for bit, step in self._of(high).items()}
        return above | {
            bit: step if bit not in above and self._fits(step, size) else None for bit, step in steps.items()
        }

    def _in_digit(self, digit: Digit) -> Iterator[tuple[int, Dim | None]]:
        above = None if digit.size is None else digit.below * digit.size
        for bit, step in self._of(digit.number).items():
            if step is None:
                yield bit, None
            elif above is not None and divides(above, step):
                continue
            elif divides(digit.below, step) and (above is None or self._fits(step, above)):
                yield bit, step // digit.below
            elif not self._fits(step, digit.below):
                yield bit, None


def _mask(steps: Steps) -> int:
    return sum(1 << bit for bit in steps)


def _offset(steps: Steps) -> str:
    return " + ".join(f"(lane >> {bit} & 1) * index_t({step})" for bit, step in steps.items())


def _end_of(lines: Sequence[str], at: int) -> int:
    """The line after a statement or a block."""
    depth = 0
    while depth := depth + lines[at].endswith("{") - (lines[at].strip() == "}"):
        at += 1
    return at + 1


def _indented(lines: Sequence[str]) -> list[str]:
    return ["    " + line for line in lines]
