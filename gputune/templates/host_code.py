"""Leaves out a file's host code, such as its main(), which NVRTC cannot compile."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gputune.templates.user_source import DIRECTIVE, blanked, only_code

OPENS_A_SCOPE = re.compile(r"\s*(?:(?:inline\s+)?namespace\b[\w:\s]*|extern\s*)")
TEMPLATE = r"\s*(?:template\s*(?:<.*>)?\s*)?"
CLASS = re.compile(rf"{TEMPLATE}(?:struct|class)\s+(\w+)\s*(?::[^(){{}}=]*)?", re.S)
FUNCTION = re.compile(rf"{TEMPLATE}([^()=]*?)\b(\w+)(?:::~?\w+)?\s*(?:<[^()]*>\s*)?\(.*\)[\s\w]*(?:->[^()=]*)?", re.S)
ACCESS = re.compile(r"\s*(?:(?:public|protected|private)\s*:\s*)*")
ALIGNAS = re.compile(r"\balignas\s*\((?:[^()]|\([^()]*\))*\)")  # which is no function
CALL = re.compile(r"\b(\w+)(?=\s*(?:<[^;{}]{0,200}?>\s*)?\()")
MACRO = re.compile(r"\s*#\s*define\s+(\w+)(.*)", re.S)
MACRO_LINES = re.compile(r"\s*(?:[A-Z_][A-Z_0-9]+\([^\n]*\)[ \t]*\n\s*)*")  # with no semicolon to end them
OF_THE_DEVICE = frozenset(("__global__", "__device__", "__constant__", "__shared__", "__managed__"))
STD_OF_THE_HOST = (
    r"cout|cerr|cin|endl|vector|string|(?:unordered_)?(?:map|set)|\w*stream|chrono|mt19937\w*|list|deque|queue|mutex"
    r"|thread|condition_variable|(?:unique|shared)_ptr|filesystem|random_device|\w+_(?:distribution|engine|error)"
)
OF_THE_HOST = re.compile(
    r"<<<|\b(?:cuda(?:Malloc|Memcpy|Memset|Free|Event|Stream|Error|DeviceProp|DeviceSync|Launch)\w*"
    r"|cu(?:blas|dnn|solver|sparse)[A-Z]\w*|cufft(?:Handle|Result)\w*|curand(?:Generator|Status)_t|nccl[A-Z]\w+_t"
    r"|CU(?:context|device|function|module|result|stream)|MPI_[A-Z][a-z]\w*|(?:omp|pthread)_\w*t(?=\s+\w)"
    r"|(?:timeval|timespec|time_t)(?=\s+\w)|FILE(?=\s*\*)|stderr|thrust::(?:host|device)_(?:vector|ptr)"
    rf"|std::(?:{STD_OF_THE_HOST}|exception|atomic|complex))\b"
)
USES_STD = re.compile(r"\busing\s+(?:namespace\s+std\b|std::)")
STD_VARIABLE = re.compile(rf"(?:(?:static|const|extern|typedef)\s+)*({STD_OF_THE_HOST})\b")  # with no std::
MAY_HIDE_A_QUALIFIER = re.compile(r"\boperator\b|\b[A-Z_][A-Z_0-9]+\b|\b__\w+$")
LONGEST_HEAD = 2000


class Statement(NamedTuple):
    start: int
    end: int
    head: str
    body: str  # with its braces, if it has any


class Definition(NamedTuple):
    key: str | None  # among the `_keys` of the code that uses it; None if no device code can
    start: int
    end: int


def without_host_code(source: str, named: Iterable[str]) -> str:
    """What neither device code nor `named` uses becomes spaces, so every line keeps its number."""
    code = only_code(source)
    directives = list(DIRECTIVE.finditer(code))
    macros: dict[str, str] = {}
    for macro in filter(None, (MACRO.match(each[0]) for each in directives)):
        macros[macro[1]] = f"{macros.get(macro[1], '')} {macro[2]}"
    plain = DIRECTIVE.sub(lambda match: blanked(match[0]), code)
    unused = list(_definitions(_with_paired_braces(plain, directives), _qualifiers(macros)))
    edges = [0, *(at for each in unused for at in each[1:]), len(code)]
    waiting = [*map(_as_calls, named), *(plain[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))]
    while waiting:
        keys = _keys(" ".join(waiting))
        waiting = [plain[each.start : each.end] for each in unused if each.key in keys]
        waiting += [_as_calls(macros.pop(name)) for name in keys & macros.keys()]
        unused = [each for each in unused if each.key not in keys]
    parts, done = [], 0
    for _, start, end in unused:
        parts.append(source[done:start])
        for directive in DIRECTIVE.finditer(code, start, end):
            parts += [blanked(source[start : directive.start()]), source[directive.start() : directive.end()]]
            start = directive.end()
        parts.append(blanked(source[start:end]))
        done = end
    return "".join(parts) + source[done:]


def _keys(code: str) -> set[str]:
    """Its words; and with a bracket added, those that it calls."""
    return {*re.findall(r"\w+", code), *(f"{name}(" for name in CALL.findall(code))}


def _as_calls(text: str) -> str:
    """Any word of a macro may end up being called."""
    return "".join(f"{word}() " for word in re.findall(r"\w+", text))


def _qualifiers(macros: dict[str, str]) -> frozenset[str]:
    """Those of device code, and the macros that stand for them."""
    found, words = OF_THE_DEVICE, {name: _keys(body) for name, body in macros.items()}
    while more := {name for name in words.keys() - found if words[name] & found}:
        found |= more
    return found


def _with_paired_braces(code: str, directives: list[re.Match[str]]) -> str:
    """Where the branches of an #if each open a brace, only one counts."""
    branches: list[tuple[int, bool, bool]] = []  # where it starts, whether it counts, and whether any has so far
    for directive in directives:
        is_settled = False
        if directive[1].startswith("el") or directive[1] == "endif":
            start, counts, is_settled = branches.pop() if branches else (0, True, True)
            if not counts and (text := code[start : directive.start()]).count("{") != text.count("}"):
                code = code[:start] + blanked(text) + code[directive.start() :]
        if directive[1].startswith(("if", "el")):
            counts = not is_settled and not re.search(r"if\s+0\s*$", directive[0])
            branches.append((directive.end(), counts, is_settled or counts))
    return code


def _statements(code: str) -> Iterator[Statement]:
    """Those at the top of a file or a namespace. None if its braces do not pair."""
    if code.count("{") != code.count("}"):
        return
    depth = start = opening = 0
    for mark in re.finditer("[{};]", code):
        if mark[0] == "{" and (depth or not OPENS_A_SCOPE.fullmatch(code, start, mark.start())):
            opening, depth = opening if depth else mark.start(), depth + 1
        elif depth > 1 or (depth and mark[0] == ";"):
            depth -= mark[0] == "}"
        else:
            head = code[start : opening if depth else mark.start()]
            if (depth or mark[0] == ";") and len(head.strip()) <= LONGEST_HEAD:
                body = code[opening : mark.end()] if depth else ""
                yield Statement(start + len(head) - len(head.lstrip()), mark.end(), head.strip(), body)
            depth, start = 0, mark.end()


def _may_hide_a_qualifier(before: str, name: str) -> bool:
    """A name in capitals is a macro's, unless a type comes before it."""
    return bool(MAY_HIDE_A_QUALIFIER.search(before if before.strip() and name.isupper() else before + name))


def _host_methods(members: str, at: int, qualifiers: frozenset[str]) -> Iterator[Definition]:
    """Of a class that device code uses too. Its data stays as it is."""
    for start, end, head, body in _statements(members):
        is_method = body and "(" in head and (FUNCTION.fullmatch(head) or "operator" in head)
        if is_method and not _keys(head) & qualifiers and OF_THE_HOST.search(head + body):
            yield Definition(None, at + start + len(head) - len(ACCESS.sub("", head, count=1)), at + end)


def _definitions(code: str, qualifiers: frozenset[str]) -> Iterator[Definition]:
    """All that may be host code."""
    uses_std, own = USES_STD.search(code), re.findall(r"\b(?:struct|class)\s+(\w+)", code)
    for start, end, head, body in _statements(code):
        rest = MACRO_LINES.sub("", head, count=1)
        kind, function = (pattern.fullmatch(ALIGNAS.sub("", rest)) for pattern in (CLASS, FUNCTION))
        if _keys(rest + body * bool(kind)) & qualifiers:
            yield from _host_methods(body[1:-1] * bool(kind), end - len(body) + 1, qualifiers)
            continue
        if body and rest.startswith("typedef") and (name := re.match(r"\s*\w+\s*(?=;)", code[end : end + 80])):
            end += name.end()
        ends_here = not body or function or "operator" in rest or code[end : end + 80].lstrip().startswith(";")
        of_std = uses_std and (variable := STD_VARIABLE.match(rest)) and variable[1] not in own
        if (function and function[2] == "main") or (ends_here and (of_std or OF_THE_HOST.search(rest + body))):
            yield Definition(None, start + len(head) - len(rest), end)
        elif kind and body and ends_here:
            yield Definition(kind[1], start + len(head) - len(rest), end)
        elif function and rest == head and not _may_hide_a_qualifier(*function.groups()):
            is_declaration = function[1].strip() and not re.search(r"\b(typedef|using|const(expr)?)\b", function[1])
            if is_declaration and head.startswith("template") and not re.match(r"template\s*<", head):
                yield Definition(None, start, end)  # an explicit instantiation
            elif body or is_declaration:
                yield Definition(f"{function[2]}(", start, end)
