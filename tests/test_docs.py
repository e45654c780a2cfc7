"""The examples and links of README.md and docs/. A code block's tag says what is done with it:

| python | runs; the blocks of a page share their variables |
| sh | runs, one line at a time |
| output | is what the block before it prints on standard output; `...` matches any text, and spacing is free |
| py, bash | needs a GPU, a download or a long time; only its syntax and gputune's flags are checked |
| c, cuda, csv, text | is only shown |

A block whose first line is a comment with just a file's name, such as `// saxpy.cu`, is saved as that file instead.
Each page runs in a new folder, which has copies of examples/ and benchmarks/.
"""

import ast
import doctest
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import gputune as gt
from gputune.cli import build_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
FILE_NAME = re.compile(r"(?:#|//) (\w+\.\w+)\n")
RUN = ("python", "sh")
TAGS = (*RUN, "output", "py", "bash", "c", "cuda", "csv", "text")
OPTIONAL_PACKAGES = ("torch", "onnx")
SHELL_PREAMBLE = f"""
python() {{ {shlex.quote(sys.executable)} "$@"; }}
gputune() {{ python -m gputune "$@"; }}
set -o pipefail
"""


class Block(NamedTuple):
    tag: str
    text: str
    place: str


def blocks(page):
    text = page.read_text(encoding="utf-8")
    lines = {match: text.count("\n", 0, match.start()) + 1 for match in FENCE.finditer(text)}
    return [Block(*match.groups(), f"{page.name}:{line}") for match, line in lines.items()]


def commands(block):
    return block.text.replace("\\\n", " ").splitlines()


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def run_shell(block):
    """Line by line, as `set -e` would miss a failure before an `&&`."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    for command in commands(block):
        done = subprocess.run(
            ["bash", "-c", SHELL_PREAMBLE + command], env=environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, f"{block.place}: {command}\n{done.stderr}"
        print(done.stdout, end="")


def run_python(block, variables):
    """From a file, so that tracebacks and `inspect` find the source."""
    path = Path(re.sub(r"\W", "_", block.place) + ".py").resolve()
    path.write_text(block.text, encoding="utf-8")
    exec(compile(block.text, path, "exec"), variables)


def run_page(page, capsys):
    variables, printed = {"__name__": "__main__"}, None
    for block in blocks(page):
        before, printed = printed, None
        if block.tag == "output":
            assert before is not None, f"{block.place} follows no block that runs"
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            is_shown = doctest.OutputChecker().check_output(block.text, before, flags)
            assert is_shown, f"{block.place} shows\n{block.text}but the example printed\n{before}"
        elif name := FILE_NAME.match(block.text):
            Path(name[1]).write_text(block.text, encoding="utf-8")
        elif block.tag in RUN:
            run_shell(block) if block.tag == "sh" else run_python(block, variables)
            printed = capsys.readouterr().out


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")
@each_page([page for page in PAGES if any(block.tag in RUN for block in blocks(page))])
def test_the_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    code = "".join(block.text for block in blocks(page) if block.tag in RUN)
    for package in OPTIONAL_PACKAGES:
        if re.search(rf"\b{package}\b", code):
            pytest.importorskip(package)
    for folder in ("examples", "benchmarks"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    run_page(page, capsys)


@pytest.mark.parametrize(
    "example",
    [
        "```python\nassert False\n```",
        "```sh\nfalse && true\ntrue\n```",
        "```sh\nfalse | cat\n```",
        "```python\nprint(1)\n```\n```output\n2\n```",
        "```py\nprint(1)\n```\n```output\n1\n```",
    ],
)
def test_a_broken_example_is_noticed(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (page := tmp_path / "page.md").write_text(example)
    with pytest.raises(AssertionError):
        run_page(page, capsys)


@each_page(PAGES)
def test_the_blocks_have_known_tags_valid_syntax_and_real_flags(page):
    for block in blocks(page):
        assert block.tag in TAGS, block.place
        if block.tag in ("python", "py"):
            ast.parse(block.text, block.place)
        if block.tag in ("sh", "bash"):
            for arguments in re.findall(r"(?:^|&& |bin/)gputune ([^&|>\n]*)", "\n".join(commands(block)), re.M):
                build_parser().parse_args(shlex.split(arguments, comments=True))


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page([*PAGES, ROOT / "CHANGELOG.md"])
def test_relative_links_and_anchors_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert [link for link in links if "://" not in link and not resolves(link)] == []


def test_the_public_names_are_documented():
    docs = "".join(page.read_text(encoding="utf-8") for page in PAGES if page.parent.name == "docs")
    assert [name for name in gt.__all__ if f"gt.{name}" not in docs or getattr(gt, name).__name__ != name] == []
