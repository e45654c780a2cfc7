"""Makes one text of a user's source and headers, so that records and exports hold all of it."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gputune.core.errors import InputError, shown
from gputune.core.files import PathLike, typed_path
from gputune.core.macros import HAS_INCLUDE
from gputune.templates.fingerprint import LITERAL

MOST_BYTES = 4 * 2**20
MOST_NESTED = 100
# Literals come first, as one may hold what looks like a comment.
NOT_CODE = re.compile(rf"{LITERAL}|(?<![\w'])(?:L|u8?|U)?'(?:\\.|[^'\\\n])+'|//(?:\\\n|[^\n])*|/\*.*?\*/", re.S)
DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)(?:\\\n|[^\n])*", re.M)
INCLUDED = re.compile(r'include\s*(?:"([^"\n]+)"|<([^>\n]+)>)')
GUARD = re.compile(r"\s*#\s*(?:ifndef\s|if\s*!\s*defined\b)[\s(]*(\w+)[\s)]*#\s*define\s+\1\b.*#\s*endif\s*", re.S)
# Options of nvcc's that NVRTC refuses or that `target` replaces, and that change nothing in a kernel.
OF_THE_HOST = re.compile(
    r"-(O\d|g|c|L.+|l(?!ineinfo).+|m64|Wall|Wextra)|--?(expt-relaxed-constexpr|(expt-)?extended-lambda)"
    r"|(-Xcompiler|--compiler-options|-Xlinker|-ccbin|-gencode|--generate-code|-arch)[= ](?!.*(?<![\w-])-[DU]).*"
)
WITH_A_VALUE = re.compile(
    r"-X\w+|--(compiler|ptxas)-options|-ccbin|-gencode|--generate-code|-arch|--?std|--?maxrregcount"
)


def blanked(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def only_code(text: str) -> str:
    """With spaces for comments and literals, so that each position is that in the text."""
    return NOT_CODE.sub(lambda match: blanked(match[0]), text)


def read_source(path: Path) -> str:
    from gputune.core.text import decoded, read_limited

    return re.sub(r"\r\n?", "\n", decoded(path, read_limited(path, MOST_BYTES))).rstrip("\n") + "\n"


def folders_of(include: Iterable[PathLike] | PathLike) -> list[Path]:
    given = include if isinstance(include, Iterable) and not isinstance(include, str) else [include]
    return [typed_path("an include folder", each) for each in given]


def split_flags(flags: Iterable[str] | str | None) -> tuple[list[str], list[str]]:
    """NVRTC's options, and the folders of its `-I`s. Headers that it read itself would escape the records."""
    flags = () if flags is None else flags
    given = list(flags) if isinstance(flags, Iterable) and not isinstance(flags, str) else [flags]
    if not all(isinstance(flag, str) for flag in given):
        raise InputError(f"flags must be NVRTC's options, as text, not {shown(flags)}")
    options, folders, rest = [], [], map(str, given)
    for flag in rest:
        flag += next(rest, "") if flag in ("-D", "-U", "-I") else ""
        flag += f"={next(rest, '')}" if WITH_A_VALUE.fullmatch(flag) else ""
        if flag.startswith(("--pre-include", "-include")):
            raise InputError(f"in place of the flag {flag}, write an #include in the file")
        if folder := re.fullmatch(r"(?:-I\s*|--include-path[= ])(.+)", flag):
            folders.append(folder[1])
        elif not OF_THE_HOST.fullmatch(flag):
            options.append(re.sub(r"^(-[DU])\s+", r"\1", flag))
    return options, folders


def line_mark(number: int, name: str) -> str:
    """The compiler's messages then give the user's own file and line."""
    return f"#line {number} {json.dumps(name, ensure_ascii=False)}\n"


class Inliner:
    """A header that it does not find is left to the compiler, which has CUDA's."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders
        self._open: list[Path] = []
        self._done: set[Path] = set()  # those that would be skipped from here on
        self._numbers: dict[Path, int] = {}
        self._bytes = 0

    def text(self, source: str, name: str, folder: Path | None, is_certain: bool = True) -> str:
        """`is_certain` unless an #if may skip it."""
        self._bytes += len(source)
        if self._bytes > MOST_BYTES or len(self._open) > MOST_NESTED:
            raise InputError(f"{name}: the source and its headers pass the limit of 4 MiB, or of 100 nested headers")
        # Once a header is inlined, the compiler would not find it.
        source = HAS_INCLUDE.sub(lambda m: "1" if self._find(m[2], folder if m[1] == '"' else None) else m[0], source)
        return "".join(self._parts(source, name, folder, is_certain))

    def _parts(self, source: str, name: str, folder: Path | None, is_certain: bool) -> Iterator[str]:
        code, done = only_code(source), 0
        depth = -bool(GUARD.fullmatch(code))
        for directive in DIRECTIVE.finditer(code):
            depth += directive[1].startswith("if") - (directive[1] == "endif")
            wanted = INCLUDED.match(source, directive.start(1))
            if wanted and (path := self._find(wanted[1] or wanted[2], folder if wanted[1] else None)):
                yield source[done : directive.start(1)] + "\n"  # a comment may end on this line; a lone # does nothing
                yield self._header(path, wanted[1] or wanted[2], is_certain and depth <= 0)
                # What follows it on its line may open a comment.
                yield line_mark(source.count("\n", 0, wanted.end()) + 1, name)
                done = wanted.end()
            elif done and directive[1] in ("else", "elif", "endif"):  # a skipped branch skips its marks too
                yield (
                    source[done : directive.end()] + "\n" + line_mark(source.count("\n", 0, directive.end()) + 1, name)
                )
                done = directive.end()
        yield source[done:]

    def _find(self, name: str, beside: Path | None) -> Path | None:
        folders = itertools.chain([beside] if beside else [], self._folders)
        return next(
            (path.resolve() for folder in folders if (path := folder / name.replace("\\", "/")).is_file()), None
        )

    def _header(self, path: Path, name: str, is_certain: bool) -> str:
        source, name = read_source(path), path.name if Path(name).is_absolute() else name  # exports hold the name
        once = re.search(r"^[ \t]*#[ \t]*pragma[ \t]+once\b", code := only_code(source), re.M)
        is_guarded = once or GUARD.fullmatch(code)
        if path in self._done or (is_guarded and path in self._open):
            return ""
        if once:
            source = source[: once.start()] + blanked(once[0]) + source[once.end() :]
        self._open.append(path)
        text = line_mark(1, name) + self.text(source, name, path.parent, is_certain)
        self._open.pop()
        if is_guarded and is_certain:
            self._done.add(path)
        guard = f"GPUTUNE_ONCE_{self._numbers.setdefault(path, len(self._numbers))}"
        return f"#ifndef {guard}\n#define {guard}\n{text}#endif\n" if once else text
