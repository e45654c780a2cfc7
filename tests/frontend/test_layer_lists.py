"""Built-in networks and CSV files."""

import pytest
from support import ROOT

import gputune as gt
from gputune.frontend.layers import spreadsheet

CLEAN = (ROOT / "examples/layers.csv").read_text()
EXPECTED = [
    (gt.Conv2d((1, 64, 56, 56), (64, 64, 3, 3), padding=1, bias=True, activation="relu"), 4),
    (gt.Conv2d((1, 14, 14, 96), (3, 3, 1, 96), 2, (0, 0, 1, 1), 1, 96, "NHWC", "float16", True, False, "relu6"), 2),
    (gt.Dense((1, 1280), (1000, 1280), "float16", bias=True), 1),
    (gt.BroadcastAdd((1, 7, 7, 144), (1, 1, 1, 144)), 1),
]
ROWS = [(line + "," * 12).split(",")[:13] for line in CLEAN.splitlines()]
TIMES = CLEAN.replace("1x64x56x56", "1×64×56×56")
SAVED = {
    "clean": CLEAN,
    "a byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "UTF-16": TIMES.encode("utf-16"),
    "UTF-16 with no mark": TIMES.encode("utf-16-be"),
    "UTF-16 with a Ctrl-Z": ("\ufeff" + TIMES + "\x1a").encode("utf-16-be"),
    "Windows-1252": TIMES.encode("cp1252"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";").replace(";4;", ";4,0;"),
    "tabs": CLEAN.replace(",", "\t"),
    "upper case": CLEAN.upper(),
    "another order": "\n".join(",".join(row[::-1]) for row in ROWS),
    "spaces": CLEAN.replace(",", " , ").replace("1x1280", "1 x 1280"),
    "blank rows and a title": '"Layers, op by op"\n,,\n' + CLEAN.replace("\n", "\n\n,,,\n"),
    "notes": "\n".join(
        ",".join([*row, note]) for row, note in zip(ROWS, ["notes", '"a, b\nc"', "=1", "", "x"], strict=True)
    ),
    "other spellings": CLEAN.replace("true", "1")
    .replace(",4,", ",4.0,")
    .replace("float16", "half", 1)
    .replace("float16", "fp16"),
    "a million empty rows at the end": CLEAN + ",,,\r\n" * 2**20,
    "comments": CLEAN + "#\n####\n#TODO\n#why?\n# N/A\n",
    "the header again": CLEAN.replace("dense", CLEAN.splitlines()[0] + "\ndense"),
    "errors among the notes": "notes," + CLEAN.strip().replace("\n", "\n#REF!,"),
    "other headings": CLEAN.replace("padding", "pads")
    .replace("dtype", "data type")
    .replace("bias", "hasBias")
    .replace("op,input,weight,count", "Layer type,Input shape,filter,Repeats"),
    "an index, as pandas writes one": "," + CLEAN.strip().replace("\n", "\n7,"),
    "a total": CLEAN + "Total,,,8\n",
    "a layer named total, and a duration": "name,duration," + CLEAN.strip().replace("\n", "\ntotal,3,"),
    "quoted tuples": CLEAN.replace("1x64x56x56", '"(1, 64, 56, 56)"'),
    "bare tuples": CLEAN.replace("1x64x56x56", "(1, 64, 56, 56)").replace("0x0x1x1", "[0,0,1,1]"),
    "a layer in two rows": CLEAN.replace(",4,", ",3,") + CLEAN.splitlines()[1].replace(",4,", ",1,"),
}


def load(tmp_path, text):
    (tmp_path / "net.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return gt.load_tasks(tmp_path / "net.csv")


@pytest.mark.parametrize("how", SAVED)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, how):
    assert [(task.workload, task.count) for task in load(tmp_path, SAVED[how])] == EXPECTED


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("stride", "strdie", "row 1, column 7: 'strdie' looks like a misspelling of 'stride'"),
        ("1x1280", '"1x1,280"', "row 4, column input: the comma"),
        ("count", "count_all", "misspelling of 'count'"),
        ("bias", "bais", "misspelling of 'bias'"),
        ("weight", "operand", "column weight: the header lacks"),
        ("groups", "count", "column count: it appears twice"),
        ("relu6", "tanh", "row 3, column activation: 'tanh' is not one of"),
        (",4,", ",4.5,", "row 2, column count: '4.5' is not a whole number"),
        (",4,", ",0,", "row 2, column count"),
        (",4,", ',"4,000",', "thousands or a fraction"),
        ("1000x1280", "1000x128", "row 4, column input or weight"),
        ("1x1280", "1xx1280", "row 4, column input"),
        ("1x1280", "", "row 4, column input: the value is missing"),
        ("float16,,,", "float16,,2,", "row 4, column stride: dense takes no stride"),
        ("0x0x1x1", "0,0,1,1", "row 3, column 14: 'true' has no heading"),
        ("dense", '"dense', "row 4: a quote is never closed"),
        (CLEAN, "", "no header row"),
    ],
)
def test_a_mistake_gets_its_row_column_and_cause(tmp_path, old, new, message):
    with pytest.raises(gt.Error, match=message):
        load(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize("column", ["op", "stride", "count", "dtype", "name", "precision"])
@pytest.mark.parametrize(
    "cell",
    ["#N/A", "#n/a", "#REF!", "#DIV/0!", "#NAME?", "Err:502", "#NV", "#N/D", "#¡VALOR!", "#VALEUR !", "#ЗНАЧ!"],
)
def test_an_error_cell_is_never_a_default(tmp_path, column, cell):
    row = {"op": "conv2d", "input": "1x3x8x8", "weight": "4x3x3x3", column: cell}
    with pytest.raises(gt.Error, match=f"row 2, column {column}: .* is a spreadsheet's error"):
        load(tmp_path, ",".join(row) + "\n" + ",".join(row.values()))


@pytest.mark.parametrize(
    ("text", "where"),
    [
        (CLEAN + "#REF!,,\n", "row 6"),
        (CLEAN + "#N/A,#N/A,#N/A\n", "row 6"),
        (CLEAN.replace("stride", "#REF!"), "row 1"),
    ],
)
def test_an_error_cell_is_no_comment_blank_row_or_heading(tmp_path, text, where):
    with pytest.raises(gt.Error, match=f"{where}, .* is a spreadsheet's error"):
        load(tmp_path, text)


def test_limits(tmp_path):
    for text, limit in (
        (CLEAN + "\n" * spreadsheet.MAX_LINES + "add,1,1", "100000 lines"),
        (CLEAN + "add,1,1" + "," * spreadsheet.MAX_CELLS, "2000000 cells"),
        ("op,input,weight" + ",note" * spreadsheet.MAX_COLUMNS, "row 1: .* 1000 columns"),
        ("op,input,weight\nadd,1," + "1x" * 501, "row 2, column weight: .* 1000 characters"),
    ):
        with pytest.raises(gt.Error, match=limit):
            load(tmp_path, text)
    with pytest.raises(gt.Error, match="20000 rows"):
        load(tmp_path, "op,input,weight\n" + "add,1,1\n" * (spreadsheet.MAX_ROWS + 1))
    with pytest.raises(gt.Error, match="16 MiB"):
        load(tmp_path, bytes(spreadsheet.MAX_FILE_BYTES + 1))
    with pytest.raises(gt.Error, match="64 axes"):
        load(tmp_path, "op,input,weight\nadd,1," + "x".join("1" * 65))


# Multiply-adds as torchvision publishes them, and BERT's 12 layers of 12 · 768² weights for each of 128 tokens.
@pytest.mark.parametrize(
    ("name", "layers", "multiply_adds"),
    [
        ("resnet18", 23, 1.814e9),
        ("resnet50", 56, 4.089e9),
        ("mobilenet_v2", 54, 0.301e9),
        ("bert_base", 75, 144 * 768**2 * 128),
    ],
)
def test_built_in_networks_have_their_known_sizes(name, layers, multiply_adds):
    tasks = gt.load_tasks(name)
    assert sum(task.count for task in tasks) == layers == sum(len(task.layers) for task in tasks)
    assert bool(tasks.untuned) == (name == "bert_base")
    assert sum(task.count * task.workload.flops for task in tasks) / 2 == pytest.approx(multiply_adds, rel=2e-3)


def test_options_reach_the_layers_or_are_refused():
    first = gt.load_tasks("resnet50", batch=32, dtype="float16", layout="NHWC")[0].workload
    assert (first.input, first.weight, first.dtype) == ((32, 224, 224, 3), (7, 7, 3, 64), "float16")
    assert gt.load_tasks("bert_base", sequence=384)[1].workload.input == (1, 384, 768)
    for source, options in (
        ("resnet18", {"sequence": 8}),
        (ROOT / "examples/layers.csv", {"batch": 2}),
        ("resnet19", {}),
    ):
        with pytest.raises(gt.Error, match=next(iter(options), "not a built-in")):
            gt.load_tasks(source, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["€", "größe", "µ"])
def test_a_name_survives_each_encoding(tmp_path, name, encoding):
    assert load(tmp_path, f"op\tinput\tweight\tname\r\nadd\t4\t4\t{name}".encode(encoding))[0].name == name


def test_headings_that_only_sound_alike_are_notes(tmp_path):
    [task] = load(tmp_path, "op,input,weight,base,depth,layer_type,parameter count\nadd,4,4,a,b,c,d")
    assert (task.workload, task.count) == (gt.BroadcastAdd((4,), (4,)), 1)


TRANSFORMER = """\
op,input,weight,dtype,layout,residual,activation,kind,eps,causal,mask,mask_kind,scale,gated,weight_bits,group
attention,1x9x1..64x64,1x3x1..64x64,half,joined,,,,,yes,,,,,,
attention,2x4x8x16,2x4x24x16,,NCHW,,,,,no,2x1x1x24,added,0.5,,,
matmul,8x16x64,8x64x16,,,,,,,,,,,,,
norm,1..512x768,,,,true,,rms,1E-05,,,,,,,
LayerNorm,128x768,,,,,,,,,,,,,,
softmax,4x1000,,,,,,,,,,,,,,
dense,1..512x768,3072x768,half,,,silu,,,false,,,,true,4,32
dense,1x768,768x768,,,,gelu_tanh,,,,,,,no,int8,
"""
LENGTH, TOKENS = gt.Range(1, 64), gt.Range(1, 512)
TRANSFORMER_LAYERS = [
    gt.Attention((1, 9, LENGTH, 64), (1, 3, LENGTH, 64), True, dtype="float16", layout="joined"),
    gt.Attention((2, 4, 8, 16), (2, 4, 24, 16), mask=(2, 1, 1, 24), mask_kind="added", scale=0.5),
    gt.Matmul((8, 16, 64), (8, 64, 16)),
    gt.Norm((TOKENS, 768), "rms", eps=1e-5, residual=True),
    gt.Norm((128, 768)),
    gt.Norm((4, 1000), "softmax"),
    gt.Dense((TOKENS, 768), (3072, 768), "float16", activation="silu", gated=True, weight_bits=4, group=32),
    gt.Dense((1, 768), (768, 768), activation="gelu_tanh", weight_bits=8),
]


@pytest.mark.parametrize("shape", ["1..512x768", "1 .. 512 × 768", "1…512x768", "(1..512, 768)"])
def test_a_transformers_rows(tmp_path, shape):
    assert [task.workload for task in load(tmp_path, TRANSFORMER.replace("1..512x768", shape))] == TRANSFORMER_LAYERS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1..512x768", "512..1x768", "row 5, column input: a range's highest size"),
        ("1..512x768", "1-512x768", "row 5, column input: .* ranges like 1..512x768"),
        ("1..512x768", "1..2..3x768", "row 5, column input"),
        ("128x768", "128x1..768", "row 6: .* only for its leading axes"),
        ("128x768,,,,,,", "128x768,,,,,,rms", "row 6, column kind: 'rms' contradicts the op 'LayerNorm'"),
        (",rms,", ",max,", "row 5, column kind: 'max' is not one of layer, rms, softmax"),
        ("2x4x24x16", "", "row 3, column weight: the value is missing"),
        ("2x1x1x24", "2x1x1x25", "row 3: the mask"),
        (",false,", ",true,", "row 8, column causal: dense takes no causal"),
        (",4,32", ",4,30", "row 8, column group: group must be a multiple of 8"),
        (",4,32", ",#N/A,32", "row 8, column weight_bits: .* is a spreadsheet's error"),
        ("causal", "casual", "misspelling of 'causal'"),
        ("weight_bits", "notes", "row 8, column group: '32' means nothing without a value under weight_bits"),
    ],
)
def test_a_mistake_in_a_transformers_rows(tmp_path, old, new, message):
    with pytest.raises(gt.Error, match=message):
        load(tmp_path, TRANSFORMER.replace(old, new))
