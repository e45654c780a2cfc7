"""A config as C's macros."""

import re
from collections.abc import Mapping
from typing import Any

from gputune.core.errors import InputError, shown
from gputune.core.kernel import identifier

HAS_INCLUDE = re.compile(r'\b__has_include[ \t]*\([ \t]*([<"])([^>"\n]+)[>"][ \t]*\)')
KNOBS = "the knobs"  # the name that `#line` gives them before a user's source


def defines(config: Mapping[str, Any]) -> str:
    """Text is taken as C, such as a type's name. A tuple becomes a list with commas, and None leaves its knob out."""
    given = ((knob, value) for knob, value in config.items() if value is not None)
    return "".join(
        f"#define {identifier('a knob that is a macro', knob)} {_spelt(knob, value)}\n" for knob, value in given
    )


def knobs_in(source: str) -> dict[str, str]:
    """The text of each knob that is defined before a user's source."""
    defined = re.search(rf'^#line 1 "{KNOBS}"\n(?:#define .*\n)*', source, re.M)
    return dict(re.findall(r"^#define (\w+) (.*)", defined[0], re.M)) if defined else {}


def _spelt(knob: str, value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(_spelt(knob, item) for item in value)
    if isinstance(value, str) and (not value.isprintable() or value.rstrip().endswith("\\") or "/*" in value):
        raise InputError(f"knob {knob} has the value {shown(value)}, which does not fit on one line of C")
    return str(int(value) if isinstance(value, bool) else value)
