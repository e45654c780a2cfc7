"""Constants as C source."""

import re
from collections.abc import Sequence


def row(*values: object) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


def array(declaration: str, rows: Sequence[str], filler: str) -> str:
    """C has no empty arrays, so `filler` stands in for no rows."""
    return f"static const {declaration}[] = {{\n" + "".join(f"    {each},\n" for each in rows or [filler]) + "};"


def data(bits: bytes) -> str:
    return '"' + "".join(f"\\x{byte:02x}" for byte in bits) + '"'


def string(text: str) -> str:
    """A literal in which a user's text can only be text. Octal escapes also rule out trigraphs."""
    encoded = text.encode("utf-8", "backslashreplace")
    return '"' + re.sub(rb"[^A-Za-z0-9_. -]", lambda match: b"\\%03o" % match[0][0], encoded).decode() + '"'
