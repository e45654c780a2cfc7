"""Each cell of a layer list or a chain, in a column that we know, is understood or refused."""

from dataclasses import replace

import pytest

import gputune as gt
from gputune.frontend.layers.columns import KEYWORDS
from gputune.rotor.chain_file import read_chain

X, W = (1, 4, 8, 9), (6, 4, 3, 3)
DENSE, CONV, HEADS = gt.Dense((2, 64), (8, 64)), gt.Conv2d(X, W), gt.Attention((1, 2, 8, 16), (1, 2, 8, 16))
ROWS = {
    "dense": "2x64,8x64",
    "conv2d": "1x4x8x9,6x4x3x3",
    "attention": "1x2x8x16,1x2x8x16",
    "matmul": "2x8,8x4",
    "add": "2x8,8",
    "norm": "2x8,",
    "pool2d": "1x4x8x9,",
}


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "net.csv").write_text(text, encoding="utf-8")
        return gt.load_tasks(tmp_path / "net.csv")

    return load


def one_row(op, **cells):
    return f"op,input,weight,{','.join(cells)}\n{op},{ROWS.get(op, ROWS['pool2d'])},{','.join(cells.values())}\n"


def each(op, column, spellings, workload, **others):
    return [(one_row(op, **others, **{column: spelling}), workload) for spelling in spellings.split("|")]


def dense(**changes):
    return replace(DENSE, **changes)


@pytest.mark.parametrize(
    ("text", "workload"),
    [
        *each("dense", "precision", "fp16|Half|FP-16|torch.float16", dense(dtype="float16")),
        *each("dense", "precision", "fp32|full|32|32-bit|None", DENSE),
        *each("dense", "precision", "16|16 bit|bf16", dense(dtype="bfloat16"), dtype="bf16"),
        *each("dense", "dtype", "tf32|TensorFloat-32", dense(precision="tf32")),
        *each("dense", "weight_bits", "W4|int4|4-bit|4 bits|4.0|uint4|q4|w4g128", dense(weight_bits=4)),
        *each("dense", "weight_bits", "32|fp32|none|no|0", DENSE),
        *each("dense", "quantization", "w4a16-g32", dense(dtype="float16", weight_bits=4, group=32), dtype="half"),
        *each("dense", "precision", "W8A16", dense(dtype="float16", weight_bits=8), dtype="half"),
        *each("dense", "Group size", "32|g32", dense(weight_bits=8, group=32), bits="8"),
        *each("dense", "gated", "swiglu|SwiGLU", dense(gated=True, activation="silu")),
        *each("dense", "activation", "GeGLU", dense(gated=True, activation="gelu")),
        *each("dense", "gated", "geglu|yes", dense(gated=True, activation="gelu_tanh"), act="gelu_new"),
        *each("dense", "activation", "linear|no|None|nn.Identity()", DENSE),
        *each("dense", "use_bias", "yes|X|WAHR|\N{CHECK MARK}", dense(bias=True)),
        *each("dense", "causal", "no|FALSCH|\N{BALLOT X}", DENSE),
        *each("dense", "padding", "valid|0|None", DENSE),
        *each("conv2d", "padding", "same|SAME", gt.Conv2d(X, W, padding=1)),
        *each("conv2d", "padding", "same", gt.Conv2d(X, W, padding=2, dilation=2), dilation_rate="2"),
        *each("conv2d", "padding", "same|SAME_UPPER", gt.Conv2d(X, W, 2, (0, 1, 1, 1)), strides="2"),
        *each("conv2d", "padding", "SAME_LOWER", gt.Conv2d(X, W, 2, (1, 1, 0, 1)), strides="2"),
        *each("conv2d", "memory_format", "channels_first|NCHW", CONV, kernel_size="3", group="1"),
        *each("MaxPool2d", "pool_size", "2|2x2", gt.Pool2d(X, 2), ceil_mode="false"),
        *each("GlobalAveragePool", "window", "|global", gt.Pool2d(X, kind="average")),
        *each(
            "avg_pool",
            "padding",
            "same",
            gt.Pool2d(X, 2, 2, (0, 0, 0, 1), "average", count_include_pad=False),
            window="2",
        ),
        *each("attention", "mask", "causal", replace(HEADS, causal=True)),
        *each("attention", "isCausal", "yes", replace(HEADS, causal=True)),
        *each("norm", "epsilon", "1e-3", gt.Norm((2, 8), eps=1e-3)),
        ("op,input,weight,group\nconv,1x4x8x9,6x2x3x3,2", gt.Conv2d(X, (6, 2, 3, 3), groups=2)),
        (
            "op,input,weight,layout,pad\nconv,1x8x9x4,1x3x4x6,torch.channels_last,same",
            gt.Conv2d((1, 8, 9, 4), (1, 3, 4, 6), padding=(0, 1), layout="NHWC"),
        ),
        ("op,input\nnorm,2x1 280", gt.Norm((2, 1280))),
        (one_row("dense", weight_bytes="2048", kernel="sgemm", fps="30", task="7", input_h="2"), DENSE),
    ],
)
def test_a_spelling_with_one_meaning_is_understood(load, text, workload):
    assert [task.workload for task in load(text)] == [workload]


@pytest.mark.parametrize("op", ROWS)
@pytest.mark.parametrize("column", [*KEYWORDS, "count"])
def test_no_column_passes_over_nonsense_in_any_row(load, op, column):
    with pytest.raises(gt.Error, match=f"row 2, column {column}: "):
        load(one_row(op, **({"window": "2"} if op == "pool2d" else {}) | {column: "maybe"}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *each("dense", "precision", "int8|int4|fp8|mixed|0.93", "column precision: .* is not one of"),
        *each("dense", "weight_bits", "3|-4|nf4|fp4|16g32", "column weight_bits: .* is not one of"),
        *each("dense", "weight_bits", "w8a8", "column weight_bits: .* 8-bit numbers"),
        *each("dense", "weight_bits", "w4a16|16", "column weight_bits: .* could be bfloat16 or float16"),
        *each("dense", "weight_bits", "w4a16|fp16", "column weight_bits: .* contradicts the dtype", dtype="fp32"),
        *each("dense", "precision", "tf32|fp32|bf16", "column precision: .* contradicts the dtype", dtype="half"),
        *each("dense", "gated", "swiglu", "column gated: .* contradicts the activation", activation="none"),
        *each("dense", "gated", "no", "column gated: .* contradicts the activation", activation="swiglu"),
        *each("dense", "group", "32", "column group: .* without a value under weight_bits"),
        *each("dense", "scale", "0.5", "column scale: dense takes no scale"),
        *each("dense", "trans_a", "1", "column transposed: dense takes no"),
        *each("conv2d", "weight_bits", "4", "column weight_bits: conv2d takes no"),
        *each("conv2d", "gated", "yes", "column gated: conv2d takes no"),
        *each("conv2d", "kernel_size", "5", "column weight: .* contradicts the window"),
        *each("pool2d", "window", "None", "column window"),
        *each("pool2d", "ceil_mode", "true", "column ceil_mode: pool2d takes no", window="2"),
        *each("attention", "mask_kind", "added", "column mask_kind: .* without a value under mask"),
        *each("dense", "precison", "fp16", "row 1, column 4: .* misspelling of 'precision'"),
        *each("dense", "weigth bits", "4", "row 1, column 4: .* misspelling of 'weight_bits'"),
        *each("dense", "data type", "half", "row 1, column dtype: it appears twice", dtype="half"),
        *each("dense", "dtype.1", "half", "row 1, column 5: .* a part or a copy of 'dtype'", dtype=""),
        *each("conv2d", "stride_w", "2", "row 1, column 5: .* a part or a copy of 'stride'", stride="1"),
        ("op,input,weight,,\nadd,4,4,,fp16", "row 2, column 5: 'fp16' has no heading"),
        ("op,input,weight,bias\nfc,1x4,4x4,\N{CHECK MARK}\nfc,2x4,4x4,x", "row 3, column bias: among ticks"),
        ("add,8,8\nop,input,weight\nadd,4,4", "row 1: it is above the header"),
        ("op,input\nnorm,4\nop,input,weight\nadd,4,4", "row 3: this header differs"),
        ("op,input,notes\nnorm,4\nop,input,dtype\nnorm,8,half", "row 3: this header differs"),
        ("op,input,weight\nadd,4,4\nsum,8,8", "row 3, column input: .* row of totals"),
        ("name,op,input,dtype\na,norm,4\ntotal,,,half", "row 3, column dtype: .* row of totals"),
        ("notes,op,input\n#1,norm,4\n#2,norm,", "row 3, column input: the value is missing"),
        ('op,input\nnorm,"1,280"', "row 2, column input: .* one number or two"),
    ],
)
def test_the_rest_is_refused_with_its_place_and_cause(load, text, message):
    with pytest.raises(gt.Error, match=message):
        load(text)


def test_a_count_may_be_a_factor(load):
    assert load("op,input,qty\nnorm,4,3x\nnorm,4,×4")[0].count == 7


CHAIN = "name,forward,backward,output_bytes,saved_bytes\na,1,2,10,20\nb,3,4,30,40\n"


@pytest.fixture
def chain(tmp_path):
    def chain(text):
        (tmp_path / "c.csv").write_text(text, encoding="utf-8")
        return read_chain(tmp_path / "c.csv")

    return chain


def test_a_chains_headings_may_have_other_names_and_units(chain):
    text = "Layer,Fwd (ms),backwardUs,Output [MiB],saved in GB,fwd workspace (KB),bwd_tmp\na,1.5,2 s,1.500,2,3,4 bytes"
    assert chain(text) == ([gt.Stage(1.5e-3, 2, 1.5 * 2**20, 2 * 10**9, 3000, 4)], ["a"])


@pytest.mark.parametrize(
    ("row", "names"),
    [
        *((row, "a b") for row in ("Total,4,6,40,60", "Sum,4,6,40,60", ",4,6,40,60", "Total:,,,40,60")),
        ("Subtotal,4,6,40,60\nc,1,1,1,1\nSubtotal,1,1,1,1\nGrand total,5,7,41,61", "a b c"),
        ("sum,1,1,1,1", "a b sum"),
        ("c,4,6,40,60", "a b c"),
    ],
)
def test_a_chains_totals_are_told_from_its_stages(chain, row, names):
    assert chain(CHAIN + row)[1] == names.split()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CHAIN + "total,9,9,1,1", "row 4, column forward: 'total' is not the sum"),
        ("z,1,1,1,1\n" + CHAIN, "row 1: it is above the header"),
        (CHAIN + "c,1,1,1,1,500", "row 4, column 6: '500' has no heading"),
        (CHAIN + "c,1,1,1M,2M", "row 4, column output_bytes: .* one of the units"),
        (CHAIN + "c,1,1,1,2.048 B", "row 4, column saved_bytes: .* thousands"),
        (CHAIN.replace("forward", "forward (min)"), "row 1, column 2: .* misspelling of 'forward'"),
        (CHAIN.replace("name", "fwd_ms"), "row 1, column forward: it appears twice"),
        (CHAIN.replace("name", "workspace"), "row 1, column 1: .* could be forward_temp_bytes"),
        (CHAIN.replace("name", "count").replace("a,", "1,").replace("b,", "12,"), "row 3, column count"),
    ],
)
def test_a_chains_other_cells_are_refused(chain, text, message):
    with pytest.raises(gt.Error, match=message):
        chain(text)
