"""Layer norm, RMS norm and softmax, over the last axis."""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from gputune.core.analytic import Work, register_cap
from gputune.core.dtype import FLOAT16, FLOAT32
from gputune.core.errors import InputError, one_of, shown
from gputune.core.kernel import Kernel, Launch
from gputune.core.ranges import ceil_div
from gputune.core.sampling import VALUES, Sampler, positions
from gputune.core.shapes import Shape, whole_numbers
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.core.workload import Array, CheckInputs, CheckValues, Tolerance, VendorCall, Workload
from gputune.templates.shrink import smaller_size
from gputune.templates.source import build_kernel, spilled_to_memory
from gputune.templates.variant import Rule, Variant, min_blocks, widest

USUAL_EPS = {"layer": 1e-5, "rms": 1e-6, "softmax": None}
PARAMETERS = {"layer": ("w", "bias"), "rms": ("w",), "softmax": ()}
LENGTH_PERIOD = 2**16  # more than any team's registers hold


def checked_eps(eps: Any) -> float:
    """As a float32 has it, so that every reader gives the same."""
    is_number = isinstance(eps, numbers.Real) and not isinstance(eps, bool)
    if not is_number or not (eps == 0 or 1e-37 <= eps <= 1e37):
        raise InputError(f"eps must be 0, or a number from 1e-37 to 1e37, not {shown(eps)}")
    return float(f"{abs(float(eps)):.6g}")


@dataclass(frozen=True)
class Norm(Workload):
    """With `residual`, of x + residual. `eps` is by default 1e-5 for a layer norm, and 1e-6 for an RMS norm."""

    op = "norm"
    where_ranges = "only for its leading axes"
    input: Shape
    kind: str = "layer"
    dtype: str = "float32"
    _: KW_ONLY
    eps: float | None = None
    residual: bool = False

    def _check(self) -> None:
        self._set(input=whole_numbers("the input shape", self.input, 1, ranges=True))
        if not self.input:
            raise InputError("norm needs an input of at least one axis")
        self._set(residual=bool(one_of("residual", self.residual, (False, True))))
        usual, eps = USUAL_EPS[one_of("kind", self.kind, USUAL_EPS)], self.eps
        if eps is None:
            return
        if usual is None:
            raise InputError(f"a softmax takes no eps, but was given {shown(eps)}")
        self._set(eps=None if checked_eps(eps) == usual else checked_eps(eps))

    @property
    def rows(self) -> int:
        return math.prod(self.input[:-1])

    @property
    def length(self) -> int:
        return self.input[-1]

    @property
    def epsilon(self) -> float:
        """What is added to the variance."""
        return (USUAL_EPS[self.kind] or 0.0) if self.eps is None else self.eps

    @property
    def input_shapes(self) -> dict[str, Shape]:
        parameters = dict.fromkeys(PARAMETERS[self.kind], self.input[-1:])
        return {"x": self.input, **parameters} | ({"residual": self.input} if self.residual else {})

    @property
    def output(self) -> Shape:
        return self.input

    @property
    def operand_shapes(self) -> list[Shape]:
        return [self.input]

    @property
    def flops(self) -> int:
        return 5 * math.prod(self.input)

    def free_sizes(self) -> dict[str, int]:
        return {"rows": self.rows}

    def with_sizes(self, sizes: Mapping[str, int]) -> "Norm":
        return replace(self, input=(sizes["rows"], self.length))

    def variants(self, target: Target) -> Sequence[Variant]:
        return [Rows(self, target)]

    def reference(self, inputs: Mapping[str, Array]) -> Array:
        with np.errstate(invalid="ignore", divide="ignore"):
            x = inputs["x"] + inputs["residual"] if self.residual else inputs["x"]
            x = x.astype(np.promote_types(x.dtype, np.float32))  # squares and sums would overflow a narrow type
            if self.kind == "softmax":
                powers = np.exp(x - x.max(-1, keepdims=True))
                return np.asarray(powers / powers.sum(-1, keepdims=True))
            if self.kind == "layer":
                x = x - x.mean(-1, keepdims=True)
            y = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * inputs["w"]
        return np.asarray(y + inputs["bias"] if self.kind == "layer" else y)

    def check_inputs(self, rng: np.random.Generator) -> Iterator[CheckInputs]:
        def normal(step: float = 2.0**-12) -> Array:
            """In whole steps, so that adding the residual is exact."""
            return np.round(rng.standard_normal(self.input, np.float32) / step) * step

        def case(x: Array, residual: Array) -> CheckInputs:
            parameters = {name: rng.standard_normal(self.length, np.float32) for name in PARAMETERS[self.kind]}
            return CheckInputs({"x": x, **parameters} | ({"residual": residual} if self.residual else {}))

        # Far from zero, in steps that bfloat16 has there. E[x²] - E[x]² loses the variance, and exp(x) overflows.
        yield case(1000 + normal(4), normal(4))
        if self.kind == "softmax":
            # Masked as by attention, with whole threads' shares at -inf, and so low that a zero would win the maximum.
            kept = np.arange(self.length) >= rng.integers(0, self.length, (*self.input[:-1], 1))
            yield case(np.where(kept, normal(4) - 1000, -np.inf), normal(4))
        else:
            yield case(1024 * normal(), 1024 * normal())  # whose squares are past float16's range
        # The last element outweighs all the others, so that no sum can do without it.
        x = normal()
        x[..., -1] = min(2**15, math.ceil(1 + (math.log if self.kind == "softmax" else math.sqrt)(self.length)))
        yield case(x, normal())

    def check_values(self, rng: np.random.Generator) -> CheckValues:
        """Signs take turns, as a short row of nearly equal values would magnify any rounding."""
        x = rng.integers(64, 256, (VALUES, 2)) * [1, -1] / 128
        residual = {"residual": rng.integers(-32, 32, VALUES) / 128} if self.residual else {}
        return CheckValues({**super().check_values(rng).arrays, "x": x, **residual})

    def sample(self, sampler: Sampler) -> tuple[Array, Array]:
        outputs = positions((self.rows, self.length), sampler.choose(self.rows, self.length))
        places = {name: outputs[0] if name in PARAMETERS[self.kind] else outputs for name in self.input_shapes}
        return outputs, self.reference({name: sampler.read(name, each) for name, each in places.items()})

    def tolerance(self, integers: bool, gain: float) -> Tolerance:
        sums = self.summation_error(self.length)
        if self.kind != "softmax":
            return self.element.epsilon + sums, sums
        # Probabilities are judged by their own size, down to what the type holds. The fast exponential is off by about
        # a unit in the last place for each 1 in its argument.
        return self.element.epsilon + sums + 64 * FLOAT32.epsilon, 2.0**-24 if self.element is FLOAT16 else 1e-30

    def smaller(self) -> "Norm":
        # Only short rows share a block with many others.
        rows = smaller_size(self.rows, 256 if self.length <= 256 else 16 if self.length <= 4096 else 2)
        length = smaller_size(self.length, LENGTH_PERIOD)
        return self if (rows, length) == (self.rows, self.length) else replace(self, input=(rows, length))

    def settings(self) -> list[str]:
        eps = [] if self.eps is None else [f"eps={self.eps:g}"]
        return [self.kind, *eps, *super().settings(), *(["+residual"] if self.residual else [])]

    def sizes(self) -> tuple[int, ...]:
        return self.rows, self.length

    def macros(self) -> dict[str, str | bool]:
        kinds = {"is_layer": self.kind == "layer", "is_softmax": self.kind == "softmax"}
        inputs = {"has_weight": "w" in self.input_shapes, "has_residual": self.residual}
        return {**kinds, **inputs, "eps": f"{self.epsilon:e}f"}

    def vendor_calls(self, torch: Any) -> Iterator[VendorCall]:
        functional, axis = torch.nn.functional, (self.length,)
        calls: dict[str, VendorCall] = {
            "layer": ("layer_norm", lambda x, w, bias: functional.layer_norm(x, axis, w, bias, self.epsilon)),
            "rms": ("rms_norm", lambda x, w: functional.rms_norm(x, axis, w, self.epsilon)),
            "softmax": ("softmax", lambda x: functional.softmax(x, -1)),
        }
        label, call = calls[self.kind]
        yield label, lambda x, residual=None, **rest: call(x if residual is None else x + residual, **rest)


class Rows(Variant):
    """A block has `teams` rows. Each has `team` threads, which hold up to `held` of its elements at a time."""

    name = "rows"
    takes_ranges = True
    workload: Norm

    @property
    def vec(self) -> int:
        return widest(self.workload.length, 16 // self.workload.itemsize)

    def knobs(self) -> Mapping[str, Sequence[Any]]:
        return {
            "team": (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024),
            "teams": (1, 2, 4, 8, 16, 32, 64, 128, 256),
            "held": (8, 16, 32, 64),
        }

    def rules(self) -> list[Rule]:
        return [lambda team, teams: team * teams % 32 == 0 and team * teams <= 1024]

    def pruning(self) -> list[Rule]:
        length, vectors = self.workload.length, self.workload.length // self.vec

        def is_snug(team: int, held: int) -> bool:
            """A row is read twice only where no team could hold it, and then by a large one."""
            if self._rounds(team, held) > 1:
                return length > 8192 and team >= 256 and held <= 32
            return team < 2 * vectors and (held == 8 or self._rounds(team, held // 2) > 1)

        return [
            is_snug,
            lambda team: team * self.vec * self.workload.itemsize >= 64 or 2 * team >= vectors,  # whole sectors
            lambda team, teams: 64 <= team * teams <= max(team, 256) or (team, teams) == (32, 1),
            lambda team, teams, held: self._registers(team, held) <= register_cap(team * teams),
        ]

    def default(self) -> Config:
        """The smallest team that leaves each thread about two accesses, or 8 narrow ones."""
        each = max(8, 2 * self.vec)
        team = min(512, 1 << (ceil_div(self.workload.length, each) - 1).bit_length())
        fitting = [held for held in self.knobs()["held"] if self._registers(team, held) <= register_cap(team)]
        held = next((held for held in fitting if self._rounds(team, held) == 1), 16)
        return {"team": team, "teams": max(1, 128 // team), "held": held}

    def probes(self) -> list[Config]:
        return [{"team": 4, "teams": 16, "held": 8}, {"team": 192, "teams": 1, "held": 64}]

    def render(self, config: Config) -> Kernel:
        norm, team, held = self.workload, config["team"], config["held"]
        threads, blocks = team * config["teams"], ceil_div(norm.rows, config["teams"])
        launch = Launch(norm.name, (blocks,), (threads,), tuple(norm.shapes), self._shared_bytes(config))
        constants = {"vec": self.vec, "items": self._items(team, held), "reads_early": self._reads_early(team, held)}
        constants["min_blocks"] = min_blocks(self.target, blocks, threads, min(255, self._registers(team, held)))
        sizes = {"rows": norm.rows, "length": norm.length}
        return build_kernel(norm, "ops/norm.cu", [launch], sizes=sizes, knobs=config | constants)

    def work(self, config: Config) -> list[Work]:
        norm, team, teams, held = self.workload, config["team"], config["teams"], config["held"]
        rounds, parameters, blocks = self._rounds(team, held), len(PARAMETERS[norm.kind]), ceil_div(norm.rows, teams)
        vectors, reads = rounds * self._items(team, held), (1 + norm.residual) * min(rounds, 2)
        streams, row_bytes = reads + parameters + 1, norm.length * norm.itemsize
        sums = {"layer": 3, "rms": 1, "softmax": 2}[norm.kind]
        shuffles = sums * (team - 1).bit_length()
        # A row that is read again has to outlast those of all the other SMs in L2.
        waiting = (rounds > 1) * (1 + norm.residual) * min(norm.rows, self.target.sms * teams) * row_bytes
        again = norm.rows * (1 + norm.residual) * row_bytes * spilled_to_memory(waiting, self.target) / max(1, waiting)
        # Each team in a warp reads lines of its own.
        passes = max(1, self.vec * norm.itemsize / 4, min(32 / team, row_bytes / team / 4))
        work = Work(
            blocks=blocks,
            threads=team * teams,
            registers=min(self._registers(team, held), register_cap(team * teams)),
            shared_bytes=self._shared_bytes(config),
            memory_bytes=norm.bytes_read() + norm.rows * row_bytes + again,
            cache_bytes=(min(teams, norm.rows) * (reads + 1) + parameters) * row_bytes,
            fmas=vectors * self.vec * (2 * sums + 1 + norm.residual),
            instructions=50 + vectors * streams * (1 + self.vec * norm.element.is_narrow) + 2 * shuffles,
            load_store_cycles=vectors * streams * passes + shuffles,
            trips=(2 * rounds if rounds > 1 else 1) + bool(parameters and not self._reads_early(team, held)),
            barriers=min(sums, 2) * (team > 32),
        )
        return [work]

    def _rounds(self, team: int, held: int) -> int:
        return ceil_div(self.workload.length, team * held)

    def _items(self, team: int, held: int) -> int:
        return min(held // self.vec, ceil_div(self.workload.length, team * self.vec))

    def _reads_early(self, team: int, held: int) -> bool:
        """Whether the weight and the bias are asked for along with the row, which saves a trip to memory."""
        return self._rounds(team, held) == 1 and self._items(team, held) * self._words() <= 8

    def _words(self) -> int:
        """The registers that one access fills."""
        return ceil_div(self.vec * self.workload.itemsize, 4)

    def _registers(self, team: int, held: int) -> int:
        """For the values, and for all the loads that are in flight beside them."""
        norm, items = self.workload, self._items(team, held)
        parameters = len(PARAMETERS[norm.kind]) * (items if self._reads_early(team, held) else min(items, 2))
        return 28 + items * self.vec + (items * norm.residual + parameters) * self._words()

    def _shared_bytes(self, config: Config) -> int:
        """Three floats for each warp."""
        return int(config["team"] * config["teams"] // 32 * 12) if config["team"] > 32 else 0
