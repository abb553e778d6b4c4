"""Decorators that compile functions with Numba, and the on-disk cache of the compiled code.

A kernel is a plain loop over arrays that its caller allocates. That lets Numba omit reference counting, which otherwise
dominates both the compile time and the cost of passing a tuple of arrays to a helper.
"""

import functools
import hashlib
import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import event
from numba.core.registry import CPUDispatcher
from numba.extending import register_jitable

log = logging.getLogger(__name__)

type AnyFunction = Callable[..., Any]

_COMPILER_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_IMPORT_PATTERN = re.compile(r"^from (streamer\.(?!settings )[\w.]*) import", re.MULTILINE)


@functools.cache
def _read_source(module_name: str) -> str:
    path = Path(__file__).parents[2].joinpath(*module_name.split("."))
    return (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text(encoding="utf-8")


@functools.cache
def get_cache_directory(module_name: str) -> Path | None:
    """Returns the cache directory for the kernels of `module_name`, or None if it is not writable.

    The directory is named by a hash of the module's source and that of its transitive imports, because Numba does not
    invalidate a kernel when a helper in another file changes.
    """
    module_names = [module_name]
    for importer in module_names:
        imported_names = dict.fromkeys(_IMPORT_PATTERN.findall(_read_source(importer)))
        module_names += [name for name in imported_names if name not in module_names]
    digest = hashlib.sha256("".join(map(_read_source, module_names)).encode()).hexdigest()[:16]
    cache_root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    suffix = "-checked" if numba.config.BOUNDSCHECK else ""
    with suppress(OSError, RuntimeError):  # `expanduser` raises RuntimeError if the user has no home directory.
        directory = Path(cache_root, "streamer", digest + suffix).expanduser()
        directory.mkdir(parents=True, exist_ok=True)
        return directory if os.access(directory, os.W_OK) else None
    return None


def kernel[Function: AnyFunction](function: Function) -> Function:
    """Compiles and caches a loop that Python calls. It releases the GIL, so other threads can run meanwhile."""
    cache_directory = get_cache_directory(function.__module__)
    previous_directory = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(cache_directory)
    try:
        return cast(Function, numba.njit(nogil=True, cache=cache_directory is not None, **_COMPILER_OPTIONS)(function))
    finally:
        numba.config.CACHE_DIR = previous_directory


class _HelperDispatcher(CPUDispatcher):  # type: ignore[misc]
    """Widens integer arguments to int64, so that a helper is not compiled again for each width and each constant."""

    def get_call_template(self, args: Any, kws: Any) -> Any:
        widened_types = (numba.int64 if isinstance(arg_type, numba.types.Integer) else arg_type for arg_type in args)
        return super().get_call_template(tuple(widened_types), kws)


def kernel_helper[Function: AnyFunction](function: Function, inline: bool = False) -> Function:
    """Compiles a function that only other compiled code may call. Its integer arguments become int64."""
    options = _COMPILER_OPTIONS | {"nopython": True, "no_cpython_wrapper": True, "forceinline": inline}
    return cast(Function, _HelperDispatcher(function, targetoptions=options))


def inline_helper[Function: AnyFunction](function: Function) -> Function:
    """Compiles a `kernel_helper` that LLVM always inlines into its callers."""
    return kernel_helper(function, inline=True)


def vectorized_helper[Function: AnyFunction](function: Function) -> Function:
    """Compiles a helper whose floating-point additions may be reordered, which allows SIMD instructions."""
    return cast(Function, register_jitable(fastmath={"reassoc", "contract"}, **_COMPILER_OPTIONS)(function))


def jitable[Function: AnyFunction](function: Function) -> Function:
    """Makes `function` callable from compiled code, while Python callers still run it uncompiled."""
    return cast(Function, register_jitable(**_COMPILER_OPTIONS)(function))


def slice_helper[Function: AnyFunction](function: Function) -> Function:
    """Compiles a helper that returns an array slice. Without reference counting, Numba must inline such a helper."""
    return cast(Function, numba.njit(inline="always", **_COMPILER_OPTIONS)(function))


# Numba must also inline a helper that takes a function as an argument, or it could not cache the calling kernel.
higher_order_helper = slice_helper


class _CompilationLogger(event.Listener):  # type: ignore[misc]
    """Logs once that kernels are being compiled, so that a slow first start does not look like a hang."""

    def __init__(self) -> None:
        self._has_logged = False

    def on_start(self, compilation: Any) -> None:
        module_name = compilation.data["dispatcher"].py_func.__module__ or ""
        if self._has_logged or not module_name.startswith("streamer."):
            return
        self._has_logged = True
        if directory := get_cache_directory(module_name):
            log.info("compiling kernels, which can take a minute; later starts load them from %s", directory.parent)
        else:
            log.warning("compiling kernels, which can take a minute; to cache them, set a writable NUMBA_CACHE_DIR")

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _CompilationLogger())
