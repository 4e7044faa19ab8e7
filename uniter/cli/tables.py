"""Tables for the terminal, which paste into Markdown."""

from collections.abc import Callable, Mapping
from typing import Any


def markdown_table(
    corner: str, rows: Mapping[str, Mapping[str, Any]], as_text: Callable[[Any], str]
) -> str:
    """`rows` maps each row's name to its cells by column."""
    columns = list(next(iter(rows.values()), {}))
    lines = [[corner, *columns], ["---"] * (1 + len(columns))]
    lines += [[name, *(as_text(row[column]) for column in columns)] for name, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
