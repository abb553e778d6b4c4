"""Prints lines and tables. Strings from the input are never interpreted as Rich markup or as terminal control codes."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

_NON_TERMINAL_WIDTH = 10_000  # In a file or a pipe, no table is wrapped.


class Printer:
    def __init__(self, use_stderr: bool = False) -> None:
        self._console = Console(stderr=use_stderr, highlight=False)
        if not self._console.is_terminal:
            self._console.width = _NON_TERMINAL_WIDTH

    @property
    def width(self) -> int:
        """The line width in characters."""
        return self._console.width

    def print_line(self, line: str = "", style: str = "") -> None:
        self._console.print(self._make_text(line, style), soft_wrap=True)

    def print_warning(self, message: str) -> None:
        self.print_line(f"warning: {message}", "yellow")

    def print_table(self, headers: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int) -> None:
        """The first `text_column_count` columns are aligned left. The others hold numbers, and are aligned right."""
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for index, header in enumerate(headers):
            justify: JustifyMethod = "left" if index < text_column_count else "right"
            table.add_column(self._make_text(header), justify=justify, overflow="fold")
        for row in rows:
            table.add_row(*map(self._make_text, row))
        self._console.print()
        self._console.print(table)

    def _make_text(self, text: str, style: str = "") -> Text:
        """Escapes the characters that are not printable, or that the console's encoding lacks."""
        encoding = self._console.encoding
        return Text(_escape_unprintable(text).encode(encoding, "backslashreplace").decode(encoding), style)


def _escape_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
