"""Decorators that compile this package's loops with numba. Compiled code has no bounds checks."""

from collections.abc import Callable
from typing import Any

import numba

from octattention_ros.jit.cache import enable_disk_cache
from octattention_ros.jit.pipelines import HelperDispatcher, KernelCompiler

_Decorator = Callable[[Callable[..., Any]], Any]

# For functions that only kernels call. A `jit_inline` function may allocate and take functions as
# arguments; a `jit_helper` function may not, and compiles faster.
jit_inline: _Decorator = numba.njit(inline="always", error_model="numpy")


def jit_helper(function: Callable[..., Any]) -> Any:
    """Translate `function` to LLVM IR, which each kernel that calls it inlines."""
    return HelperDispatcher(function, forceinline=True, error_model="numpy", _nrt=False)


def jit_kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile `function` to run without the GIL, and cache its machine code on disk."""
    compile_function = numba.njit(
        nogil=True,
        error_model="numpy",
        no_cfunc_wrapper=True,
        pipeline_class=KernelCompiler,
        **options,
    )
    return enable_disk_cache(compile_function(function))


def jit_loop(function: Callable[..., Any]) -> Any:
    """Compile a kernel that allocates nothing, and so needs no reference counting of its arrays."""
    return jit_kernel(function, _nrt=False)
