"""Which quantization a checkpoint's settings describe."""

from typing import Any, NamedTuple

from gputune.core.errors import InputError, one_of, shown
from gputune.core.quantization import BITS, GROUP, checked_format
from gputune.integrations.pretrained.files import Files, read_json

LAYOUTS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm", "gemv")}


class Scheme(NamedTuple):
    layout: str
    bits: int
    group: int | None  # None for a layer's whole depth
    desc_act: bool
    by_gptqmodel: bool


def read_scheme(files: Files, config: dict[str, Any]) -> Scheme | None:
    """None for a plain checkpoint. Older packages keep their settings, or some of them, in a file of their own."""
    inline = config.get("quantization_config") or {}
    if not isinstance(inline, dict):
        raise InputError(f"the quantization_config of {files.folder} must be a JSON object, not {shown(inline)}")
    beside = files.find("quantize_config.json", "quant_config.json")
    settings = (read_json(beside[0]) if beside else {}) | inline
    try:
        return _scheme(settings) if settings else None
    except InputError as error:
        raise InputError(f"gputune does not read the quantization of {files.folder}: {error}") from error


def _scheme(settings: dict[str, Any]) -> Scheme:
    def first(*names: str, default: Any = None) -> Any:
        value = next((settings[name] for name in names if settings.get(name) is not None), default)
        return value.lower() if isinstance(value, str) else value

    implied = "bitsandbytes" if "load_in_8bit" in settings else "awq" if "w_bit" in settings else "gptq"
    method = one_of("quant_method", first("quant_method", default=implied), LAYOUTS)
    layout = first("checkpoint_format", "format", "version" if method == "awq" else "", default=LAYOUTS[method][0])
    other = "marlin" if settings.get("is_marlin_format") else "llm-awq" if first("backend") == "llm-awq" else None
    one_of("the format", other or layout, LAYOUTS[method])
    one_of("pack_dtype", first("pack_dtype", default="int32"), ["int32"])
    for name in ("rotation", "adapter"):  # GPTQModel's, which change what a layer computes
        if settings.get(name):
            raise InputError(f"it has the setting {name}")
    bits = one_of("bits", first("bits", "w_bit"), BITS if method == "gptq" else [4])
    group = first("group_size", "q_group_size", default=GROUP)
    bits, size = checked_format(bits, GROUP if group == -1 else group)
    by_gptqmodel = "gptqmodel" in str(settings.get("meta"))
    return Scheme(layout, bits, None if group == -1 else size, bool(settings.get("desc_act")), by_gptqmodel)
