"""The disk cache of the kernels' machine code."""

import contextlib
import fcntl
import functools
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.environment import Environment
from numba.core.runtime import rtsys

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The submodules of `jit` do not change what a kernel computes, so they are no part of its checksum.
_IMPORT_PATTERN = re.compile(
    r"^from octattention_ros(?!\.jit\.)([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE
)
_NO_CACHE_MESSAGE = (
    "no cache directory is writable, so each start compiles for a minute; set NUMBA_CACHE_DIR"
)
_miss_handlers: list[Callable[[], object]] = []


@functools.cache
def _read_source(path: str) -> bytes | None:
    """Return the content of the file `path`, or None if there is none."""
    try:
        return Path(path).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


@functools.cache
def _find_imported_files(path: str) -> set[str]:
    """Return the source files of this package that the module at `path` imports at top level.

    Paths are strings here, since pathlib would add a tenth to the start of a command.
    """
    imported_files = set[str]()
    for module_name, names in _IMPORT_PATTERN.findall((_read_source(path) or b"").decode()):
        stem = f"{_PACKAGE_DIRECTORY}{module_name.replace('.', '/')}"
        if _read_source(f"{stem}.py") is not None:
            imported_files.add(f"{stem}.py")
            continue
        for name in re.findall(r"(\w+)(?: as \w+)?", names):
            candidates = f"{stem}/{name}.py", f"{stem}/{name}/__init__.py", f"{stem}/__init__.py"
            existing_files = [file for file in candidates if _read_source(file) is not None]
            imported_files.update(existing_files[:1])
    return imported_files


@functools.cache
def compute_source_checksum(path: str) -> int:
    """Return the CRC-32 of the module at `path` and of its transitive imports from this package."""
    source_files, pending_files = set(), {path}
    while pending_files:
        source_files.add(source_file := pending_files.pop())
        pending_files |= _find_imported_files(source_file) - source_files
    return zlib.crc32(b"".join(_read_source(file) or b"" for file in sorted(source_files)))


def require_writable_cache() -> None:
    """Raise PermissionError if compiled kernels cannot be stored."""
    try:
        _KernelCache(require_writable_cache)
    except RuntimeError as error:
        raise PermissionError(_NO_CACHE_MESSAGE) from error


@contextlib.contextmanager
def on_first_cache_miss(handler: Callable[[], object]) -> Iterator[None]:
    """Call `handler`, which may fill the cache, before any thread first compiles a kernel."""
    _miss_handlers[:] = [handler]
    try:
        yield
    finally:
        _miss_handlers.clear()


@contextlib.contextmanager
def _lock_file(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


class _KernelSerialiser(CompileResultCacheImpl):
    def reduce(self, result: Any) -> tuple[Any, ...]:
        """Omit the environments of inlined functions, which only object mode reads.

        Loading one imports its module, and one of numba's modules imports scipy.
        """
        return tuple(
            () if isinstance(item, tuple) and item and isinstance(item[0], Environment) else item
            for item in super().reduce(result)
        )

    def rebuild(self, target_context: Any, payload: tuple[Any, ...]) -> Any:
        """Load the machine code. The bitcode is parsed only if another kernel links it."""
        (name, kind, (machine_code, bitcode)), descriptor, *other_items = payload
        wrapper_name = descriptor.llvm_cpython_wrapper_name
        symbols = llvm.parse_assembly(f'define void @"{wrapper_name}"() {{ ret void }}')
        library_state = name, kind, (machine_code, symbols.as_bitcode())
        result = super().rebuild(target_context, (library_state, descriptor, *other_items))
        result.library._get_module_for_linking = functools.partial(llvm.parse_bitcode, bitcode)
        return result


class _KernelCache(FunctionCache):
    """A cache that several processes fill at once, without compiling any signature twice."""

    _impl_class = _KernelSerialiser

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self.compilation_locks = contextlib.ExitStack()  # held from a miss until after the save

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        # numba would import all of its implementations here, and scipy. Only compiling needs them.
        rtsys.initialize(target_context)
        result = self._load_overload(signature, target_context)
        if result is None:
            if _miss_handlers:
                _miss_handlers.pop()()
            self.compilation_locks.enter_context(self._lock(signature))
            result = self._load_overload(signature, target_context)
        return result

    def save_overload(self, signature: Any, result: Any) -> None:
        with self._lock("index"):  # or else two signatures could get the same data file
            super().save_overload(signature, result)

    def _lock(self, key: object) -> contextlib.AbstractContextManager[None]:
        self._impl.locator.ensure_cache_path()
        name = f"{self._impl.filename_base}.{zlib.crc32(str(key).encode()):08x}.lock"
        return _lock_file(Path(self.cache_path, name))


def enable_disk_cache(kernel: Any) -> Any:
    """Store the machine code of the numba dispatcher `kernel` on disk, and return `kernel`."""
    # numba invalidates its cache when a kernel's file changes, but not when an imported constant or
    # helper does. Cache entries are keyed by name, so the name includes a checksum of the imports.
    function, compile_signature = kernel.py_func, kernel.compile
    function.__qualname__ += f"_{compute_source_checksum(function.__code__.co_filename):08x}"

    @functools.cache  # on first use, since a command calls few of the kernels that it imports
    def open_cache() -> contextlib.AbstractContextManager:
        try:  # beside the source, or else in the user's cache directory
            kernel._cache = _KernelCache(function)
        except RuntimeError:
            warnings.warn(_NO_CACHE_MESSAGE, stacklevel=1)
            return contextlib.nullcontext()
        return kernel._cache.compilation_locks

    def compile_and_unlock(signature: Any) -> Any:
        with global_compiler_lock, open_cache():
            return compile_signature(signature)

    kernel.compile = compile_and_unlock
    return kernel
