"""Finds the names that a function's bytecode references, without running it.

The result tells which columns a metric reads, so that only those are computed and stored.
"""

import dis
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any


def find_referenced_names(function: Callable[..., Any]) -> frozenset[str]:
    """Returns the attribute names, global names and string constants that `function` references.

    Follows references to other functions, if they are defined in or below the directory of `function`.
    """
    reachable_functions: list[Any] = [inspect.unwrap(function)]
    directory = reachable_functions[0].__code__.co_filename.rpartition("/")[0]
    names = set[str]()
    for current in reachable_functions:
        direct_names = set(_iter_names(current.__code__))
        values = _find_referenced_values(current, direct_names)
        names |= direct_names | {value for value in values if isinstance(value, str)}
        for value in values:
            callee = getattr(value, "function", value) if callable(value) else value  # One metric may call another.
            is_local = isinstance(callee, FunctionType) and callee.__code__.co_filename.startswith(directory)
            if is_local and callee not in reachable_functions:
                reachable_functions.append(callee)
    return frozenset(names)


def _find_referenced_values(function: FunctionType, attribute_names: set[str]) -> list[Any]:
    """Returns the globals, defaults and closure values of `function`, and those attributes of any module among them."""
    values = [function.__globals__.get(name) for name in _iter_global_names(function.__code__)]
    values += function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is still empty.
            values.append(cell.cell_contents)
    modules = [value for value in values if isinstance(value, ModuleType)]
    return values + [vars(module).get(name) for module in modules for name in attribute_names]


def _iter_global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_global_names(constant)


def _iter_names(constant: Any) -> Iterator[str]:
    """Yields the names and string constants in a code object or constant, recursively."""
    if isinstance(constant, CodeType):
        yield from constant.co_names
        constant = constant.co_consts
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, tuple | frozenset):
        for element in constant:
            yield from _iter_names(element)
