"""The syntax of Abaqus input files: keyword lines, their data, and the files that they include."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kacflow import limits
from kacflow.files.text import read_bytes

_MAX_INCLUDES = 200  # in all, which also ends a file that includes itself
# It starts a joined file, whose line numbers are not the user's, and tells its format.
JOINED = b"** With the included files\n"
_COMMENT = re.compile(r"\n[ \t]*\*\*.*")
# A keyword line goes on after a comma, if more options follow.
_MORE = r"(?=[ \t]*(?:[a-z].*=|(?:generate|internal|unsorted)\b))"
_KEYWORD = re.compile(rf"\n[ \t]*\*((?:.*,[ \t]*\n{_MORE})*.*)", re.I)
_FIELD = re.compile(r'(?:"[^"\n]*"|[^,\n"])+')
_INPUT = re.compile(r"\n[ \t]*\*(include|node|element)[ \t]*(?=,)(.*?),\s*input\s*=(.*)", re.I)


@dataclass(frozen=True)
class Card:
    """A keyword with its options and its data. The keyword and the keys are in upper case."""

    keyword: str  # with no spaces
    options: dict[str, str]
    data: str
    line: int

    def option(self, key: str) -> str:
        """Return an option that must be there."""
        if not self.options.get(key):
            raise ValueError(f"{key}= is missing")
        return self.options[key]

    def rows(self) -> list[list[str]]:
        """Return the entries of each line of data that has any."""
        return [row for line in self.data.split("\n") if (row := _fields(line))]

    def numbers(self) -> list[list[float]]:
        """Return the numbers of each line. A blank is zero, and an exponent may start with D."""
        lines = (line.rstrip(", \t") for line in self.data.upper().replace("D", "E").split("\n"))
        return [[float(w) if w.strip() else 0.0 for w in ln.split(",")] for ln in lines if ln]

    def integers(self) -> np.ndarray:
        """Return the data as one list of whole numbers, whatever its lines."""
        if not (text := self.data.replace(",", " ").strip()):
            return np.zeros(0, int)
        if stray := re.search(r"[^0-9\s]\S*", text):
            raise ValueError(f"'{stray[0][:20]}' is not a whole number")
        return np.fromstring(text, int, sep=" ")


def as_text(content: bytes) -> str:
    """Return the lines, each after a line end, with the comments left blank."""
    text = content.decode("utf-8-sig", "replace").replace("\r\n", "\n").replace("\r", "\n")
    return _COMMENT.sub("\n", "\n" + text)


def with_included_files(content: bytes, path: Path) -> bytes:
    """Put in the text of each file that it names. They must be within the folder of `path`."""
    folder, text, start = path.resolve().parent, as_text(content), 0
    for count in range(_MAX_INCLUDES):
        if not (found := _INPUT.search(text, start)):
            return JOINED + text[1:].encode() if count else content
        name, *others = _fields(found[3]) or [""]
        included = (folder / name.replace("\\", "/")).resolve()
        if not included.is_relative_to(folder):
            raise ValueError(f"it includes '{name}', which is outside its folder. Move that in")
        kept = f"\n*{','.join([found[1] + found[2], *others])}" * (found[1].upper() != "INCLUDE")
        inner = as_text(read_bytes(included, limits.MESH_FILE_BYTES))
        text, start = text[: found.start()] + kept + inner + text[found.end() :], found.start()
        if len(text) > limits.MESH_FILE_BYTES:
            raise ValueError(f"it includes more than {limits.MESH_FILE_BYTES // 2**20} MiB")
    raise ValueError(f"it includes itself, or more than {_MAX_INCLUDES} files")


def cards(text: str) -> Iterator[Card]:
    """Yield the keywords of what `as_text` returns."""
    before, *parts = _KEYWORD.split(text)
    line = before.count("\n") + 1
    for head, data in zip(parts[::2], parts[1::2], strict=True):
        keyword, *options = _fields(head) or [""]
        pairs = (option.partition("=") for option in options)
        named = {_squeeze(key): value.strip() for key, _, value in pairs}
        yield Card(_squeeze(keyword), named, data, line)
        line += 1 + head.count("\n") + data.count("\n")


def _fields(text: str) -> list[str]:
    return [word for found in _FIELD.findall(text) if (word := found.replace('"', "").strip())]


def _squeeze(word: str) -> str:
    return "".join(word.upper().split())
