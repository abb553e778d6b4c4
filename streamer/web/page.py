"""Assembles the web page as one HTML document that loads no external resource."""

import base64
import functools
import hashlib
from importlib.resources import files
from string import Template

from streamer.web.json_encoding import JsonObject, serialize_json

# The scripts are concatenated in this order, and share one global scope.
_SCRIPT_NAMES = (
    "dom.js",
    "format.js",
    "url.js",
    "subjects.js",
    "headline.js",
    "axes.js",
    "plot.js",
    "charts.js",
    "incidents.js",
    "acceptance.js",
    "detail.js",
    "tables.js",
    "comparison.js",
    "outcomes.js",
    "item_groups.js",
    "main.js",
)


def render_page(status: JsonObject, plots: JsonObject | None = None) -> str:
    """If `plots` is None, the page is live: it requests the plots from the worker, and polls for the status."""
    # Only `<` could end the script element, and in JSON it occurs only within strings.
    initial_data = serialize_json({"status": status, "plots": plots}).decode().replace("<", "\\u003c")
    return Template(_read_static_file("page.html")).substitute(_build_static_parts(), initial_data=initial_data)


@functools.cache
def _build_static_parts() -> dict[str, str]:
    """Returns the template's style sheet, script and Content Security Policy."""
    style = _read_static_file("page.css")
    script = "\n".join(['"use strict";', *map(_read_static_file, _SCRIPT_NAMES)])
    policy = (
        f"default-src 'none'; style-src {_compute_csp_hash(style)}; script-src {_compute_csp_hash(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    return {"style": style, "script": script, "policy": policy}


def _read_static_file(name: str) -> str:
    return (files(__package__) / "static" / name).read_text(encoding="utf-8")


def _compute_csp_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
