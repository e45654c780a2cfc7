"""`lib.load_pretrained`, on checkpoints that transformers and the quantizers' own packages wrote."""

import copy
import hashlib
import json
import shutil
import sys
from pathlib import Path

import pytest

import gputune as gt
from gputune.core import quantization
from gputune.core.errors import InputError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from safetensors.torch import load_file, save_file  # noqa: E402

from gputune.integrations.pretrained import files, model, packed  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")

DATA = Path(__file__).parents[1] / "data" / "pretrained"
QUANTIZED = sorted(path.parent.name for path in DATA.glob("*/config.json"))
GPTQ, Q, IDS = "autogptq-4-desc-act", "model.layers.0.self_attn.q_proj", [[3, 9, 27, 17, 5]]


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(files, "PIECE", 24 * 64)  # so that tensors have several pieces, and a shorter last one
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(DATA / GPTQ, tmp_path / "copy"))


def unpatched(source, dtype=None, revision=None):
    return model.load_model(source, dtype, revision, None)


def logits(of):
    return of(torch.tensor(IDS, device=of.device)).logits


def weight(layer):
    """By the NumPy code that gputune's kernels are checked against."""
    arrays = layer.codes.cpu().numpy(), layer.scales.cpu().numpy()
    sorted_ = torch.from_numpy(quantization.dequantize(*arrays, layer.bits, layer.group, layer.in_features))
    return (sorted_ if layer.order is None else sorted_[:, layer.order.argsort().cpu()]).contiguous()


def packed_layers(of):
    return {name: layer for name, layer in of.named_modules() if isinstance(layer, packed.PackedLinear)}


def digests(of):
    return {name: hashlib.sha256(weight(one).numpy().tobytes()).hexdigest() for name, one in packed_layers(of).items()}


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def change_tensors(folder, changes):
    """None removes one."""
    tensors = {name: one.clone() for name, one in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: one for name, one in tensors.items() if one is not None}, folder / "model.safetensors")


def saved(folder, family, dtype=torch.float32, shard="1GB", **more):
    sizes = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, bos_token_id=1, eos_token_id=2, **more)
    made = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    made.generation_config.max_new_tokens = 7
    made.save_pretrained(folder, max_shard_size=shard)
    return made


@pytest.mark.parametrize("name", QUANTIZED)
def test_weights_are_those_of_the_formats_own_package_bit_for_bit(name):
    assert digests(unpatched(DATA / name)) == json.loads((DATA / name / "weights.json").read_text())


@pytest.mark.gpu
@pytest.mark.parametrize("name", QUANTIZED)
def test_repacking_on_a_gpu_gives_the_same_weights(name):
    loaded = gt.load(None, "cuda").load_pretrained(DATA / name)
    assert {tensor.device.type for tensor in (*loaded.parameters(), *loaded.buffers())} == {"cuda"}
    assert digests(loaded) == json.loads((DATA / name / "weights.json").read_text())


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_model_is_the_plain_one_with_those_weights(name):
    loaded = unpatched(DATA / name)
    assert loaded.dtype == torch.float16
    plain = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(loaded.config)).eval()
    tensors = load_file(next((DATA / name).glob("*.safetensors")))
    tensors |= {f"{key}.weight": weight(layer) for key, layer in packed_layers(loaded).items()}
    assert set(plain.load_state_dict(tensors, strict=False).missing_keys) <= {"lm_head.weight"}
    torch.testing.assert_close(logits(loaded), logits(plain), rtol=0, atol=5e-3)
    assert dict(loaded.named_parameters()).keys() <= dict(plain.named_parameters()).keys()  # no bias of zeros is kept


@pytest.mark.long
@pytest.mark.parametrize("name", [GPTQ, "gptqmodel-8-v2", "awq-gemm"])
def test_the_patched_model_generates_what_pytorch_does(name):
    fast, options = gt.load(None, "offline").load_pretrained(DATA / name), {"max_new_tokens": 3, "do_sample": False}
    ids = torch.tensor(IDS)
    assert torch.equal(fast.generate(ids, **options), unpatched(DATA / name).generate(ids, **options))
    bits = [getattr(layer.workload, "weight_bits", None) for layer in fast.gputune_layers]
    assert {layer.bits for layer in packed_layers(fast).values()} == set(bits) - {None}


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama", {"tie_word_embeddings": True, "intermediate_size": 48, "dtype": torch.bfloat16, "shard": "8KB"}),
        ("gemma3_text", {"num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 48}),
        ("gpt_neox", {"intermediate_size": 48, "dtype": torch.float16}),
        ("gpt2", {}),
    ],
)
def test_a_plain_checkpoint_loads_as_transformers_loads_it(tmp_path, family, more):
    saved(tmp_path, family, **more)
    loaded, theirs = unpatched(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(logits(loaded), logits(theirs)) and loaded.dtype == theirs.dtype
    assert loaded.num_parameters() == theirs.num_parameters()
    assert loaded.generation_config.max_new_tokens == 7 and not loaded.training


def test_dtype_converts_plain_and_packed_weights_and_is_the_tensors_where_the_config_has_none(tmp_path):
    saved(tmp_path, "gpt2", torch.bfloat16)
    change_config(tmp_path, dtype=None)
    assert logits(unpatched(tmp_path)).dtype == torch.bfloat16
    assert logits(unpatched(tmp_path, torch.float16)).dtype == torch.float16
    wide = logits(unpatched(DATA / GPTQ, "float32"))
    torch.testing.assert_close(wide, logits(unpatched(DATA / GPTQ)).float(), rtol=0, atol=5e-3)


def test_tied_weights_that_are_both_stored_stay_tied_only_if_they_are_equal(folder):
    change_config(folder, tie_word_embeddings=True)
    assert torch.equal(logits(unpatched(folder)), logits(unpatched(DATA / GPTQ)))
    change_tensors(folder, {"lm_head.weight": load_file(folder / "model.safetensors")["model.embed_tokens.weight"]})
    loaded = unpatched(folder)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_a_layer_may_be_spread_over_shards_beside_constants_that_old_models_saved(folder):
    tensors = load_file(folder / "model.safetensors") | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}
    places = {name: f"part{index % 3}.safetensors" for index, name in enumerate(sorted(tensors))}
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == shard}, folder / shard)
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert torch.equal(logits(unpatched(folder)), logits(unpatched(DATA / GPTQ)))
    (folder / "part1.safetensors").unlink()
    with pytest.raises(InputError, match=r"cannot read .*part1\.safetensors"):
        unpatched(folder)


def test_equal_orders_stay_one_tensor_through_copies_and_moves():
    loaded = unpatched(DATA / GPTQ)
    for one in (loaded, copy.deepcopy(loaded).float().half(), copy.deepcopy(loaded).to("meta")):
        attention, mlp = one.model.layers[0].self_attn, one.model.layers[0].mlp
        assert attention.q_proj.order is attention.k_proj.order is not mlp.down_proj.order
        assert (mlp.down_proj.order.dtype, mlp.down_proj.codes.dtype) == (torch.int32, torch.uint8)
    assert all(layer.order is None for layer in packed_layers(unpatched(DATA / "autogptq-8-sym")).values())
    blank = copy.deepcopy(loaded)
    for tensor in blank.state_dict().values():
        tensor.zero_()
    blank.load_state_dict(loaded.state_dict())
    assert torch.equal(logits(blank), logits(loaded))


@pytest.mark.parametrize("bits", quantization.BITS)
def test_packing_in_pytorch_pads_as_numpy_does(bits):
    codes = torch.randint(2**bits, (3, 40), dtype=torch.int32)
    assert (packed.pack(codes, bits).numpy() == quantization.pack(codes.numpy(), bits)).all()


def test_a_name_downloads_only_the_files_that_are_read_from_its_revision(monkeypatch, folder, tmp_path):
    def download(name, revision, allow_patterns, ignore_patterns):
        assert (name, revision) == ("owner/name", "gptq-4bit")
        for path in (path for pattern in allow_patterns for path in folder.glob(pattern)):
            shutil.copy(path, cache)
        return cache

    (cache := tmp_path / "cache").mkdir()
    for name in ("consolidated.safetensors", "pytorch_model.bin", "modeling.py"):
        (folder / name).touch()
    monkeypatch.setattr(files, "snapshot_download", download)
    assert digests(unpatched("owner/name", revision="gptq-4bit")) == digests(unpatched(folder))
    assert {path.name for path in cache.iterdir()} == {"config.json", "model.safetensors"}


def test_no_code_that_a_checkpoint_holds_or_names_runs(folder):
    (folder / "own.py").write_text("raise SystemExit")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    change_config(folder, auto_map=auto_map, attn_implementation="owner/kernel", _attn_implementation="owner/kernel")
    assert unpatched(folder).config._attn_implementation == "sdpa"
    change_config(folder, model_type="own")
    with pytest.raises(InputError, match="runs no code from a checkpoint"):
        unpatched(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "not 'bitsandbytes'"),
        ({"quant_method": "compressed-tensors"}, "not 'compressed-tensors'"),
        ({"quant_method": "exl2", "bits": 4.25}, "not 'exl2'"),
        ({"bits": 3}, "bits must be one of 4, 8, not 3"),
        ({"bits": 4, "is_marlin_format": True}, "not 'marlin'"),
        ({"bits": 4, "checkpoint_format": "bitblas"}, "not 'bitblas'"),
        ({"bits": 4, "pack_dtype": "int16"}, "not 'int16'"),
        ({"bits": 4, "rotation": "hadamard"}, "the setting rotation"),
        ({"bits": 4, "group_size": 12}, "multiple of 8"),
        ({"bits": 4, "quant_method": "awq", "version": "gemv_fast"}, "not 'gemv_fast'"),
        ({"bits": 4, "quant_method": "awq", "backend": "llm-awq"}, "not 'llm-awq'"),
        ({"bits": 8, "group_size": 16}, r"qweight in .* has the shape \[\d+, \d+\], and the config asks for"),
        ({"bits": 4, "group_size": 32}, "qzeros in .* has the shape"),
        (None, "has quantized tensors, and neither a quantization_config"),
        ("gptq", "must be a JSON object"),
    ],
)
def test_another_scheme_is_named(folder, settings, message):
    change_config(folder, quantization_config=settings)
    with pytest.raises(InputError, match=message):
        unpatched(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 2}, r"lacks the tensor model\.layers\.1\..* and 8 more"),
        ({"num_hidden_layers": 0}, "no plain linear layer for the tensor model.layers.0"),
        ({"vocab_size": 40}, r"embed_tokens.weight in .* has the shape \[32, 64\], and the config asks for \[40, 64\]"),
        ({"hidden_size": "wide"}, "cannot use .*config.json"),
        ({"hidden_act": "none"}, "cannot use .*config.json"),
        ({"model_type": "vit"}, "no causal language model"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changes, message):
    change_config(folder, **changes)
    with pytest.raises(InputError, match=message):
        unpatched(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{Q}.qzeros", None, f"lacks the tensor {Q}.qzeros"),
        (f"{Q}.qweight", None, f"lacks the tensor {Q}.weight"),
        (f"{Q}.g_idx", None, f"lacks the tensor {Q}.g_idx"),
        ("lm_head.weight", None, "lacks the tensor lm_head.weight"),
        (f"{Q}.g_idx", torch.zeros(64, dtype=torch.int32), "does not divide the inputs into groups of 16"),
        (f"{Q}.scales", torch.full((4, 64), 1e6), "NaN or infinite in torch.float16"),
        (f"{Q}.qweight", torch.zeros(8, 64), "has the type F32, and not I32"),
        ("model.norm.weight", torch.zeros(64, dtype=torch.int8), "has the type I8"),
        ("norm.weight", torch.zeros(64), "are for the same weight"),
        (f"{Q}.bias", torch.ones(64), f"no place for the tensor {Q}.bias"),
        ("model.layers.0.mlp.act_fn.scales", torch.ones(96), "no place for the tensor .*act_fn.scales"),
    ],
)
def test_a_missing_or_wrong_tensor_is_named(folder, name, tensor, message):
    change_tensors(folder, {name: tensor})
    with pytest.raises(InputError, match=message):
        unpatched(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", (DATA / GPTQ / "model.safetensors").read_bytes()[:-1], "cannot read .*model.safet"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "cannot read .*model.safetensors"),
        ("model.safetensors", None, "neither pickled weights nor GGUF"),
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "cannot read .*config.json"),
        ("generation_config.json", b"[]", "generation_config.json must hold a JSON object"),
    ],
    ids=range(6),
)
def test_a_missing_or_damaged_file_is_named(folder, name, content, message):
    (folder / name).write_bytes(content) if content else (folder / name).unlink()
    with pytest.raises(InputError, match=message):
        unpatched(folder)


@pytest.mark.parametrize("shard", ["../outside.safetensors", "{outside}", "pytorch_model.bin"])
def test_an_index_names_only_safetensors_files_of_its_folder(folder, shard):
    outside = (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {Q: shard.format(outside=outside)}}))
    with pytest.raises(InputError, match="no safetensors file of the same folder"):
        unpatched(folder)


def test_a_mixture_of_experts_is_sent_to_patch(tmp_path):
    saved(tmp_path, "mixtral", num_key_value_heads=1, intermediate_size=16)
    with pytest.raises(InputError, match=r"give it to lib\.patch"):
        unpatched(tmp_path)


def test_a_model_that_does_not_fit_says_what_it_needs(monkeypatch):
    monkeypatch.setattr(model, "_free_bytes", lambda device: 2**14)
    with pytest.raises(gt.Error, match=r"needs 3\.\d+e-05 GiB of memory, and cpu has 1\.53e-05 GiB free"):
        unpatched(DATA / GPTQ)


def test_wrong_arguments_and_a_missing_package_are_named(folder, monkeypatch):
    lib = gt.load(None, "offline")
    for source, options, message in [
        (folder / "nowhere", {}, "nowhere is no folder"),
        (folder / "model.safetensors", {}, "is a file; give the folder"),
        (folder, {"revision": "main"}, "revision is for a model on the hub"),
        (folder, {"dtype": "int4"}, "dtype must be one of"),
    ]:
        with pytest.raises(InputError, match=message):
            lib.load_pretrained(source, **options)
    monkeypatch.delitem(sys.modules, model.__name__)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(gt.Error, match="pip install 'transformers"):
        lib.load_pretrained(folder)
