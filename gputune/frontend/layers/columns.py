"""A layer list's columns: their names, and what each spelling in a cell says of the layer."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from gputune.core.activation import ACTIVATIONS
from gputune.core.dtype import DTYPES, FLOAT32, OPERAND_TYPES, PRECISIONS
from gputune.core.errors import whole_number
from gputune.core.quantization import BITS, checked_format
from gputune.core.ranges import Range
from gputune.frontend.layers.cells import integer, integers, number, word
from gputune.frontend.layers.headings import Headings
from gputune.templates.ops import OPERATORS

# A cell may settle several keywords, as swiglu does. A frozenset leaves the choice among its values to another cell.
Settings = dict[str, Any]
Parser = Callable[[str], Any]

TICKS = "\N{CHECK MARK} \N{HEAVY CHECK MARK} \N{WHITE HEAVY CHECK MARK}"
CROSSES = "\N{BALLOT X} \N{HEAVY BALLOT X} \N{CROSS MARK}"
YES = f"true yes y t on x 1 1.0 1,0 1.00 wahr ja vrai oui verdadero vero {TICKS}"
NO = f"false no n f off none 0 0.0 0,0 0.00 falsch nein faux non falso {CROSSES}"
SAME = ("same_upper", "same_lower")


def _choice(*meanings: tuple[str, Any], otherwise: Parser | None = None) -> Parser:
    """Each meaning's spellings, the usual one first."""
    known = {spelling.replace("_", ""): value for listed, value in meanings for spelling in listed.split()}

    def parse(text: str) -> Any:
        spelling = re.sub(r"^(torch\.nn|torch|nn|np|numpy|tf)\.|\(\)$|(?<=[^\W\d])_|_(?=[^\W\d])", "", word(text))
        if spelling in known:
            return known[spelling]
        if otherwise:
            return otherwise(text)
        raise ValueError(f"{text!r} is not one of {', '.join(listed.split()[0] for listed, _ in meanings)}")

    return parse


def shape(text: str) -> tuple[int, ...]:
    if re.fullmatch(r"[1-9]\d{0,2}[,\s]\d{3}", text):
        raise ValueError(f"{text!r} could be one number or two; write it like 1280 or 1x280")
    sizes = integers(text, ranges=True)
    return tuple(s if isinstance(s, Range) else whole_number(f"each number of {text!r}", s, 1) for s in sizes)


def _sizes(minimum: int, *lengths: int) -> Parser:
    """One number stands for both axes."""

    def parse(text: str) -> tuple[int, ...]:
        # With a decimal comma, 1,0 is one number.
        if re.fullmatch(r"\d+,0+", text):
            raise ValueError(f"{text!r} could be one number or two; write it like 1 or 1x0")
        values = tuple(whole_number(f"each number of {text!r}", value, minimum) for value in integers(text))
        if len(values) not in lengths:
            raise ValueError(f"{text!r} must be {' or '.join(map(str, lengths))} numbers")
        return values * 2 if len(values) == 1 else values

    return parse


def _positive(text: str) -> int:
    return whole_number("it", integer(text), 1)


def count(text: str) -> int:
    """4, 4x or ×4."""
    return _positive(re.sub(r"^[xX×](?=\s*\d)|(?<=[\d\s])[xX×]$", "", text))


def _real(text: str) -> float:
    return float(number(text))


def _group(text: str) -> int:
    """ONNX calls a convolution's groups so too, so only the row can say which sizes are right."""
    return _positive(re.sub(r"^[gG](?=\d)", "", text))


def _of_width(text: str, bits: str) -> Settings:
    if not (names := frozenset(name for name, dtype in DTYPES.items() if 8 * dtype.itemsize == int(bits))):
        raise ValueError(f"{text!r} asks for {bits}-bit numbers; the choices are {', '.join(DTYPES)}")
    return {"dtype": names}


def _scheme(text: str, bare: str, choices: str) -> Settings:
    """W4A16, w4g64 and their like; and a width in bits that matches `bare`."""
    plain = re.sub(r"(?<=\d)(_?bits?|[.,]0)$", "", word(text))
    found = re.fullmatch(rf"(?:w_?([48]|16|32)|(?:{bare}))(?:_?a(\d{{1,2}}))?(?:_?g(\d{{1,8}}))?", plain)
    if not found:
        raise ValueError(f"{text!r} is not one of {choices}")
    *widths, activations, group = found.groups()
    bits = next(filter(None, widths))
    if int(bits) not in BITS and (group or activations not in (None, bits)):
        raise ValueError(f"{text!r} is not one of {choices}")
    said = {"weight_bits": int(bits)} if int(bits) in BITS else _of_width(text, bits)
    said |= _of_width(text, activations) if activations else {}
    return said | ({"group": checked_format(int(bits), int(group))[1]} if group else {})


def _weight_bits(text: str) -> Settings:
    return {"weight_bits": None} | _scheme(text, "(?:(?:u?int|[iuq])_?)?([48])|(16|32)", "4, 8, w4a16, 16, 32, none")


def _number_format(text: str) -> Settings:
    """int8 is none, as it may mean the activations too."""
    return _scheme(text, "(16|32)", f"{', '.join(DTYPES | OPERAND_TYPES)}, w4a16, w8a16")


_DTYPES = {f"{name} {dtype.spellings}": name for name, dtype in DTYPES.items()}
_TYPED = [(spellings, {"dtype": name}) for spellings, name in _DTYPES.items()]
_FORMAT = _choice(
    *_TYPED,
    *((f"{name} {own.spellings}", {"dtype": FLOAT32.name, "precision": name}) for name, own in OPERAND_TYPES.items()),
    ("full highest ieee", {"dtype": FLOAT32.name, "precision": None}),
    otherwise=_number_format,
)
_GATES = [
    ("swiglu", {"gated": True, "activation": "silu"}),
    ("geglu", {"gated": True, "activation": frozenset(("gelu", "gelu_tanh"))}),
    ("reglu", {"gated": True, "activation": "relu"}),
]
_NORMS = {"layer": "layer_norm ln", "rms": "rms_norm", "softmax": "softmax"}
_OTHER_OPS = {
    "conv2d": "conv convolution",
    "dense": "linear fc fully_connected",
    "broadcast_add": "add",
    "pool2d": "pool pooling",
    "matmul": "bmm batch_matmul",
    "attention": "sdpa scaled_dot_product_attention",
}
_POOLS = {"max": "max maximum", "average": "average avg mean"}


def _poolings(prefix: str, kind: str) -> str:
    return " ".join(
        f"{prefix}{k}_{p}" for k in _POOLS[kind].split() for p in ("pool", "pool2d", "pooling", "pooling2d")
    )


parse_dtype = _choice(*_DTYPES.items())
parse_layout = _choice(("NCHW nchw channels_first", "NCHW"), ("NHWC nhwc channels_last", "NHWC"))
switch = _choice((YES, True), (NO, False))
operator = _choice(
    *((f"{name} {_OTHER_OPS.get(name, '')}", {"op": name}) for name in OPERATORS),
    *((spellings, {"op": "norm", "kind": kind}) for kind, spellings in _NORMS.items()),
    *((_poolings("", kind), {"op": "pool2d", "kind": kind}) for kind in _POOLS),
    *((_poolings("global_", kind), {"op": "pool2d", "kind": kind, "window": None}) for kind in _POOLS),
)
# Each column's parser gives the value of the keyword of that name, or Settings.
KEYWORDS: dict[str, Parser] = {
    "dtype": _FORMAT,
    "layout": parse_layout,
    "stride": _sizes(1, 1, 2),
    "padding": _choice(
        ("valid", (0, 0)), ("same same_upper", SAME[0]), ("same_lower", SAME[1]), otherwise=_sizes(0, 1, 2, 4)
    ),
    "dilation": _sizes(1, 1, 2),
    "groups": _positive,
    "bias": switch,
    "residual": switch,
    "activation": _choice(
        *(
            (f"{name or ''} {row.spellings}{'' if name else f' linear {NO}'}", name)
            for name, row in ACTIVATIONS.items()
        ),
        *_GATES,
    ),
    "window": _choice(("global", None), otherwise=_sizes(1, 1, 2)),
    "kind": _choice(*((spellings, kind) for kind, spellings in _POOLS.items())),
    "count_include_pad": switch,
    "eps": _real,
    "causal": switch,
    "mask": _choice((NO, None), ("causal", {"causal": True}), otherwise=shape),
    "mask_kind": _choice(
        ("boolean bool", "boolean"), ("added additive add", "added"), ("added_float32", "added_float32")
    ),
    "scale": _real,
    "merged": switch,
    "precision": _FORMAT,
    "gated": _choice((YES, True), (NO, False), *_GATES),
    "weight_bits": _choice((NO, None), *((s, t | {"weight_bits": None}) for s, t in _TYPED), otherwise=_weight_bits),
    "group": _group,
    "weight_parts": shape,
    "cache_shape": shape,
    "rotates": switch,
    "reads_length": switch,
    # No operator takes these, and each would change the layer.
    "ceil_mode": switch,
    "transposed": switch,
}
# Where an operator means something else by a column. An image layout says nothing of attention, as of a dense layer.
OWN_PARSERS: Mapping[tuple[str, str], Parser] = {
    ("norm", "kind"): _choice(*((f"{kind} {spellings}", kind) for kind, spellings in _NORMS.items())),
    ("attention", "layout"): _choice(
        ("heads bhsd", "heads"),
        ("rows", "rows"),
        ("joined", "joined"),
        ("NCHW nchw nhwc channels_first channels_last", {}),
    ),
}
# The values that are true of an operator without the keyword.
NEUTRAL: Mapping[str, tuple[Any, ...]] = {
    "layout": ("NCHW", "NHWC"),
    "stride": ((1, 1),),
    "padding": ((0, 0), (0, 0, 0, 0)),
    "dilation": ((1, 1),),
    "groups": (1,),
    "window": ((1, 1),),
    "count_include_pad": (False, True),
    "precision": PRECISIONS,  # a permission, which a layer that multiplies nothing has no use for
    **dict.fromkeys(("activation", "mask", "weight_bits"), (None,)),
    **dict.fromkeys(("bias", "residual", "causal", "merged", "gated", "ceil_mode", "transposed"), (False,)),
    **dict.fromkeys(("rotates", "reads_length"), (False,)),
}
HEADINGS = Headings(
    dict.fromkeys(("op", "input", "weight", "name", *KEYWORDS), "")
    | {
        "count": "counts repeat repeats repetitions occurrences multiplicity qty quantity instances layer_count "
        "num_layers n_layers",
        "dtype": "data_type datatype dtypes element_type elem_type",
        "layout": "data_format data_layout memory_format",
        "stride": "strides",
        "padding": "pad pads paddings",
        "dilation": "dilations dilation_rate",
        "groups": "grps num_groups n_groups group_count",
        "bias": "biases has_bias use_bias with_bias",
        "residual": "has_residual skip_connection shortcut",
        "activation": "act act_fn activation_fn activation_function hidden_act nonlinearity",
        "window": "window_size kernel_size kernel_shape ksize pool_size",
        "kind": "pool_type pooling_type pool_mode norm_type",
        "eps": "epsilon",
        "causal": "is_causal",
        "mask": "mask_shape attn_mask attention_mask",
        "mask_kind": "mask_type",
        "scale": "softmax_scale sm_scale",
        "gated": "is_gated glu",
        "weight_bits": "bits wbits w_bits n_bits nbits bit_width bitwidth quant quantization quantisation quantized "
        "weight_dtype weight_precision",
        "group": "group_size groupsize q_group_size",
        "transposed": "transpose trans_a trans_b transa transb a_transposed b_transposed",
    },
    stand_ins={
        "op": "op_type operator operation layer_type type",
        "input": "input_shape in_shape input_size inputs shape",
        "weight": "weight_shape filter_shape filter weights",
        "name": "layer_name layer",
    },
)
