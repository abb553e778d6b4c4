"""Renders the runbook as HTML, so that an alert can link to its entry at the worker's address."""

import functools
import re
from importlib.resources import files

from markdown_it import MarkdownIt

_STYLE = (
    ":root { color-scheme: light dark; } "
    "body { max-width: 56em; margin: 0 auto; padding: 0 20px 60vh; font: 15px/1.5 system-ui, sans-serif; } "
    "h2 { margin-top: 2em; } table { border-collapse: collapse; } "
    "th, td { padding: 4px 8px; border: 1px solid #8885; text-align: left; vertical-align: top; }"
)
_DOCUMENT_LINK = re.compile(r"\[([^]]+)]\(([\w-]+\.md)(?:#[\w-]+)?\)")
_ENTRY_HEADING = re.compile(r"<h2>(\w+)</h2>")


@functools.cache
def render_runbook() -> str:
    """Each entry's id is its alert's name in lower case. A link to another document becomes that document's path."""
    source = (files(__package__) / "static" / "runbook.md").read_text(encoding="utf-8")
    source = _DOCUMENT_LINK.sub(r"\1 (`docs/\2`)", source)
    body = MarkdownIt("commonmark", {"html": False}).enable("table").render(source)
    body = _ENTRY_HEADING.sub(lambda heading: f'<h2 id="{heading[1].lower()}">{heading[1]}</h2>', body)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>streamer runbook</title><style>{_STYLE}</style>{body}</html>"
    )
