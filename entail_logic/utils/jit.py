"""Decorators that compile functions with numba, and cache the machine code in numba's cache.

numba invalidates a cached function only when its own source file changes. A kernel here is also
keyed by a digest of everything that it calls or reads, as loaded in this process, so neither an
edit to another file nor an upgrade under a running process can leave stale machine code.
"""

import hashlib
import inspect
import logging
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import EnumType
from functools import cache, wraps
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import llvmlite
import numba
from numba import extending
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target

from entail_logic import __version__
from entail_logic.utils.errors import EntailError

_logger = logging.getLogger(__name__)
_numba_config: Any = numba.config  # its attributes are created at run time

# Division by zero follows IEEE 754, and arrays are not reference counted, so nothing can allocate.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point, which releases the GIL, on its first call with new argument types."""
    return _Kernel(function, targetoptions={"nopython": True, "nogil": True, **_OPTIONS})


def internal(function: Callable[..., Any]) -> Any:
    """Make a function callable from kernels."""
    return extending.register_jitable(**_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Make a function callable from kernels, and inline it at every call."""
    return extending.register_jitable(forceinline=True, **_OPTIONS)(function)


def primitive(*signature: str | Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make a function `emit(builder, *values)`, which emits LLVM IR, callable from kernels.

    `signature` is the names of the numba types of the result and of each parameter; or one
    function that maps the types of the arguments to a numba signature.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def lower_call(context: Any, builder: Any, _: object, values: Any) -> Any:
            return emit(builder, *values) or context.get_dummy_value()

        @wraps(emit)
        def type_call(_: object, *argument_types: Any) -> Any:
            if callable(signature[0]):
                return signature[0](*argument_types), lower_call
            result, *parameters = (getattr(numba.types, str(name)) for name in signature)
            return result(*parameters), lower_call

        return intrinsic(type_call)

    return decorate


def intrinsic(function: Callable[..., Any]) -> Any:
    """Apply `numba.extending.intrinsic`, for a primitive whose IR depends on the numba types.

    IR also depends on what its module registers with numba, such as operators and casts, which no
    name leads to. So the digest covers that module's source, as it is now, during its import.
    """
    definition = inspect.unwrap(function)
    definition.source_hash = _hash_file(inspect.getfile(definition))
    return extending.intrinsic(function)


class _Kernel(CPUDispatcher):
    """The dispatcher of `numba.njit(cache=True)`, with one cache file for each digest."""

    def compile(self, signature: Any) -> Any:
        if _numba_config.DISABLE_JIT:
            raise EntailError(
                "NUMBA_DISABLE_JIT is set, but the kernels use vector instructions that plain "
                "Python cannot run. Unset it."
            )
        with global_compiler_lock, event.install_listener("numba:compile", _CompilationListener()):
            digest = _compute_digest(self.py_func, signature)
            if _has_cache_location(self.py_func):
                self.py_func.__qualname__ = (
                    f"{self.py_func.__name__}_{digest}"  # names the cache files
                )
                with suppress(RuntimeError, OSError):  # no writable directory, or no source file
                    self.enable_caching()
            try:
                return super().compile(signature)
            except OSError, EOFError, pickle.UnpicklingError:  # a full disk or a truncated file
                if self.stats.cache_path is None:
                    raise
                for path in Path(self.stats.cache_path).glob(f"*_{digest}-*"):
                    path.unlink(missing_ok=True)
                return super().compile(signature)


class _CompilationListener(event.Listener):
    """Receives numba's events for compilations, which occur only on a cache miss."""

    def on_start(self, _: object) -> None:
        _log_compilation_once()

    def on_end(self, _: object) -> None:
        pass


@cache
def _log_compilation_once() -> None:
    _logger.info("Compiling numerical kernels for this machine. Later runs reuse them.")


def _has_cache_location(function: Callable[..., Any]) -> bool:
    """Without a home directory, numba's last resort would create "~" in the working directory."""
    has_home = os.path.expanduser("~") != "~"  # noqa: PTH111 (Path.expanduser raises)
    is_install_writable = os.access(Path(inspect.getfile(function)).parent, os.W_OK)
    return bool(_numba_config.CACHE_DIR) or is_install_writable or has_home


@cache
def _hash_file(path: str) -> str | None:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:  # an installation without source files
        return None


def _compute_digest(function: Callable[..., Any], signature: Any) -> str:
    """Hash all that determines the machine code: the function, its types, the build and the CPU."""
    versions = __version__, numba.__version__, llvmlite.__version__, EXTENSION_SUFFIXES[0]
    cpu = cpu_target.target_context.codegen().magic_tuple()
    parts = [versions, cpu, _OPTIONS, *_describe_value((function, signature), set())]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _describe_value(value: Any, visited: set[object]) -> Iterator[object]:
    """Yield a description that is equal across processes, following references to globals."""
    if callable(value) and not isinstance(value, type):
        value = inspect.unwrap(value)  # the Python function of a kernel or a primitive
    children: list[Any] = []
    if inspect.isfunction(value):
        yield value.__name__, getattr(value, "source_hash", None)
        if value not in visited:
            visited.add(value)
            children += [value.__code__, value.__defaults__, *_list_used_globals(value)]
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        children += value.co_consts
    elif isinstance(value, numba.types.BaseTuple):
        children += [getattr(value, "instance_class", None), *getattr(value, "types", ())]
    elif isinstance(value, tuple | list):
        yield len(value)
        children += value
    elif isinstance(value, EnumType):
        yield list(value)
    elif isinstance(value, type) or inspect.ismodule(value):
        yield getattr(value, "__module__", None), value.__name__, getattr(value, "_fields", None)
    else:
        yield str(value)
    for child in children:
        yield from _describe_value(child, visited)


def _list_used_globals(function: FunctionType) -> list[object]:
    """List the globals that `function` names, and the attributes of this package's modules."""
    names, scope = _list_names(function.__code__), function.__globals__
    values = [scope[name] for name in names if name in scope]
    modules = [v for v in values if inspect.ismodule(v) and v.__name__.startswith("entail_logic.")]
    return values + [vars(m)[name] for m in modules for name in names if name in vars(m)]


def _list_names(code: CodeType) -> list[str]:
    """List the global and attribute names in `code` and in the functions nested in it."""
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for inner in nested for name in _list_names(inner))]


if hasattr(os, "register_at_fork"):
    # A child that is forked while another thread loads a kernel would inherit a held lock.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
