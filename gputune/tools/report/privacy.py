"""A report gets passed around, so it names no host, GPU or folder, and its file is as private as the records."""

import re
from collections.abc import Sequence
from pathlib import Path

from gputune.core.errors import Error, InputError
from gputune.core.files import most_private, replace_file
from gputune.store.table import Table

FOLDERS = re.compile(r"(?<![\w.)\]/])(?:~[\w.-]*|\.\.?)?(?:/[^\s/'\",:;()]+)+/")
PAGE_START = b"<!doctype html>"


class Aliases:
    """Numbers the hosts and the GPUs in the order of their first records."""

    def __init__(self, table: Table) -> None:
        self._aliases = {
            name.decode("utf-8", "replace"): f"{kind} {number}"
            for kind, column in (("host", "host"), ("GPU", "gpu_uuid"))
            for number, name in enumerate(filter(None, table.labels[column].tolist()), 1)
        }

    def place(self, device: str, name: str) -> str:
        return f"{device} ({self._aliases[name]})" if name else device

    def hide(self, message: str) -> str:
        names = "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True)))
        message = without_folders(message)
        return re.sub(rf"\b(?:{names})\b", lambda found: self._aliases[found[0]], message) if names else message


def without_folders(text: str) -> str:
    return FOLDERS.sub("", text)


def write_page(page: Path, html: str, records: Sequence[Path]) -> None:
    """It replaces only a page, and takes its readers from the most private of that and the records."""
    try:
        models = [*records, page] if page.exists() else records
        if page.suffix in (".h5", ".hdf5") or (page.exists() and not _may_be_replaced(page)):
            raise InputError(f"the report would overwrite {page}, which is no report; name an .html file")
        page.parent.mkdir(parents=True, exist_ok=True)
        replace_file(page, html.encode(), like=most_private(models))
    except OSError as error:
        raise Error(f"cannot write the report {page}: {error.strerror}") from error


def _may_be_replaced(page: Path) -> bool:
    if not page.is_file():
        return False
    with page.open("rb") as file:
        return PAGE_START.startswith(file.read(64).lstrip().lower()[: len(PAGE_START)])
