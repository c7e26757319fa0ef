"""A study's result in words and tables, which its command prints and its page shows."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """A few rows of text, each with a cell under each heading. The caption may be empty."""

    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __str__(self) -> str:
        rows = [self.headings, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([self.caption, *lines] if self.caption else lines)


@dataclass(frozen=True)
class Findings:
    """The page's title, the conclusions as sentences, and the tables behind them."""

    title: str
    sentences: Sequence[str]
    tables: Sequence[Table]

    def __str__(self) -> str:
        return "\n\n".join(filter(None, [*map(str, self.tables), "\n".join(self.sentences)]))
