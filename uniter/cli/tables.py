"""Tables on the command line: the option for reading them, and text that is safe to print."""

import argparse
from collections.abc import Callable, Mapping
from typing import Any


def add_encoding_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--encoding",
        metavar="NAME",
        default="utf-8",
        help="a text table's code page, such as cp1252 (default: by its byte order mark, or UTF-8)",
    )


def markdown_table(
    corner: str, rows: Mapping[str, Mapping[str, Any]], as_text: Callable[[Any], str]
) -> str:
    """Return a table with aligned columns. `rows` maps each row's name to its cells by column."""
    columns = list(next(iter(rows.values()), {}))
    lines = [[corner, *columns], ["---"] * (1 + len(columns))]
    lines += [[name, *(as_text(row[column]) for column in columns)] for name, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def printable(text: str) -> str:
    """Escape control codes, which names, captions and answers must not send to the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
