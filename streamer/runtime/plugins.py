"""Loads the custom metrics and state columns from the modules that `metric_modules` names."""

import ast
import hashlib
import importlib
import inspect
import re
import sys
import textwrap
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from streamer.engine.metrics import METRICS, STATE_COLUMNS
from streamer.engine.metrics.declaration import Formula, Metric, StateColumn, find_declarations
from streamer.engine.metrics.facts import FACTS
from streamer.engine.metrics.listed_items import Items
from streamer.engine.metrics.plan import ITEM_COLUMNS
from streamer.engine.metrics.traffic import SERVED_TRAFFIC_COLUMNS, SETTLING_TRAFFIC_COLUMNS
from streamer.errors import PluginError
from streamer.model.metric_samples import is_reserved_series_name
from streamer.settings import Settings

_RESERVED_SCORE_COLUMNS = (*ITEM_COLUMNS, "population", *SERVED_TRAFFIC_COLUMNS, *SETTLING_TRAFFIC_COLUMNS)


def load_custom_formulas(settings: Settings) -> list[Formula]:
    """Returns the custom metrics and state columns, each with a revision. Raises PluginError if one is invalid."""
    formulas: dict[tuple[type, str], Formula] = {}
    for source in settings.metric_modules:
        for formula in _collect_formulas(source):
            _check_name(formula)
            if formulas.setdefault((type(formula), formula.name), formula) is not formula:
                raise PluginError(f"metric_modules declares {formula.name} twice: rename one of them")
    columns = [formula for formula in formulas.values() if not isinstance(formula, Metric)]
    return [
        replace(formula, revision=formula.revision or _compute_code_digest(formula, columns))
        for formula in formulas.values()
    ]


def _collect_formulas(source: Any) -> list[Formula]:
    """`source` is one element of `metric_modules`: a formula, a module, a module name or a file path."""
    if isinstance(source, Formula):
        # The state columns that a metric reads are looked up among its function's globals, as in a notebook.
        global_values = getattr(source.function, "__globals__", {}).values()
        columns = [value for value in global_values if isinstance(value, StateColumn) and not value.is_built_in]
        return [source, *(column for column in columns if column.name in getattr(source, "reads", ()))]
    module = source if isinstance(source, ModuleType) else _load_module(str(source))
    formulas = [formula for formula in find_declarations(module, Formula) if not formula.is_built_in]
    if not formulas:
        raise PluginError(
            f"metric_modules names {source}, in which no function has @streamer.metric as its top decorator"
        )
    return formulas


def _load_module(source: str) -> ModuleType:
    """`source` is the path of a `.py` file, or a module name."""
    path = Path(source).expanduser()
    is_file = source.endswith(".py")
    if is_file and not path.is_file():
        raise PluginError(f"metric_modules names {source}, but there is no such file")
    try:
        with _extend_import_path(path.resolve().parent if is_file else Path.cwd()):
            return _execute_file(path.resolve()) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        location = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise PluginError(
            f"cannot load {source} from metric_modules: {type(error).__name__}: {error}{location}"
        ) from None


def _execute_file(path: Path) -> ModuleType:
    """Bypasses the import cache, so that a notebook sees the latest version of the file at each call."""
    module = sys.modules[f"metrics_in_{path.stem}"] = ModuleType(f"metrics_in_{path.stem}")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


@contextmanager
def _extend_import_path(directory: Path) -> Iterator[None]:
    """Appends `directory` to `sys.path`. It is searched last, so that its files cannot shadow installed packages."""
    sys.path.append(str(directory))
    try:
        yield
    finally:
        sys.path.remove(str(directory))


def _check_name(formula: Formula) -> None:
    name = formula.name
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise PluginError(f"{name!r} cannot name a metric or a column: use a letter, then letters, digits and _")
    if isinstance(formula, Metric):
        is_reserved = name in METRICS or name in _RESERVED_SCORE_COLUMNS or is_reserved_series_name(name)
    else:
        is_reserved = name in FACTS or hasattr(Items, name) or any(column.name == name for column in STATE_COLUMNS)
    if is_reserved:
        raise PluginError(f"metric_modules declares {name}, but streamer uses that name itself: rename the function")


def _compute_code_digest(formula: Formula, columns: list[Formula]) -> str:
    """Returns a hash that changes with the code of the function, and of the state columns that it reads."""
    dependencies = [formula, *(column for column in columns if column.name in getattr(formula, "reads", ()))]
    versions = [dependency.revision or _normalize_code(dependency) for dependency in dependencies]
    return hashlib.sha256(repr(versions).encode()).hexdigest()[:8]


def _normalize_code(formula: Formula) -> str:
    """Returns the formula's options and its function's body, without comments, docstring and formatting."""
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(formula.function))).body[0]
    except OSError, SyntaxError:  # The function was typed at a prompt, where no state is saved either.
        return ""
    body = definition.body[1:] if ast.get_docstring(definition) else definition.body
    statements = map(ast.unparse, body)
    options = [getattr(formula, "reduce", None) or getattr(formula, "combine", "")]
    if getattr(formula, "include_empty", False):  # The default adds nothing, so that saved revisions stay valid.
        options.append("include_empty")
    return "\n".join([*options, *statements])
