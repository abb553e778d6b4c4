"""Messages for the user that carry suggested settings as data.

Write a message as a template string with a `Suggestion` in it:

    t"the ids differ only in their spelling: give {Suggestion('id_spelling', 'loose')}"

The command line and the log show the suggestion as `--id-spelling loose`, and the Python API as `id_spelling='loose'`.
Code that acts on a suggestion reads `UserMessage.suggestions`. No code parses the text of a message.
"""

import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from string.templatelib import Template, convert
from typing import Self

_SPECIAL_IN_DOUBLE_QUOTES = re.compile(r'["$`\\!]')


def format_flag(setting: str) -> str:
    """Returns the command-line flag of `setting`: `--top-k` for `top_k`."""
    return "--" + setting.replace("_", "-")


@dataclass(frozen=True)
class Suggestion:
    """A setting with a value, as a user would write it. An upper-case word such as COLUMN is a placeholder."""

    setting: str
    value: str

    def format_as_flag(self) -> str:
        """Returns the flag and its value, quoted for a POSIX shell."""
        # shlex escapes a single quote as '"'"', which is hard to read.
        prefers_double_quotes = "'" in self.value and not _SPECIAL_IN_DOUBLE_QUOTES.search(self.value)
        quoted_value = f'"{self.value}"' if prefers_double_quotes else shlex.quote(self.value)
        return f"{format_flag(self.setting)} {quoted_value}"

    def format_as_keyword(self) -> str:
        return f"{self.setting}={self.value!r}"


type MessageSource = str | Template | Suggestion


class UserMessage(str):
    """A string that keeps the suggestions in it as data. Its own text shows them as flags.

    To embed one message in another, interpolate it into a template string. An f-string would keep only its text.
    """

    _parts: tuple[str | Suggestion, ...]

    def __new__(cls, *sources: MessageSource) -> Self:
        """Concatenates `sources`."""
        parts = tuple(part for source in sources for part in _iterate_parts(source))
        text = "".join(part.format_as_flag() if isinstance(part, Suggestion) else part for part in parts)
        message = super().__new__(cls, text)
        message._parts = parts
        return message

    @property
    def suggestions(self) -> tuple[Suggestion, ...]:
        """The suggestions in the order of the text."""
        return tuple(part for part in self._parts if isinstance(part, Suggestion))

    def format_with_keywords(self) -> str:
        """Returns the text with each suggestion as a Python keyword argument."""
        return "".join(part.format_as_keyword() if isinstance(part, Suggestion) else part for part in self._parts)


def join_messages(separator: str, sources: Iterable[MessageSource]) -> UserMessage:
    """Like `separator.join(sources)`, but keeps the suggestions."""
    separated = [part for source in sources for part in (separator, source)]
    return UserMessage(*separated[1:])


def _iterate_parts(source: MessageSource) -> Iterator[str | Suggestion]:
    if isinstance(source, UserMessage):
        yield from source._parts
    elif isinstance(source, Template):
        for element in source:
            if isinstance(element, str):
                yield element
                continue
            value = convert(element.value, element.conversion)
            if isinstance(value, UserMessage | Template | Suggestion):
                yield from _iterate_parts(value)
            else:
                yield format(value, element.format_spec)
    else:
        yield source
