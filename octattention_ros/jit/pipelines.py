"""numba pipelines that omit the optimisation and code generation that no kernel benefits from."""

import functools
from collections.abc import Callable
from typing import Any

import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher

_PYTHON_WRAPPER_PREFIX = "_ZN7cpython"


class _KernelLibrary(JITCodeLibrary):
    """Leaves the wrapper that unboxes a kernel's arguments unoptimised."""

    def add_ir_module(self, ir_module: Any) -> None:
        for function in ir_module.functions:
            if function.name.startswith(_PYTHON_WRAPPER_PREFIX):
                function.attributes.add("noinline")
                function.attributes.add("optnone")
        super().add_ir_module(ir_module)


class KernelCompiler(Compiler):
    """The default pipeline, with a `_KernelLibrary` as its output."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        codegen = self.state.targetctx.codegen()
        self.state.library = _KernelLibrary(codegen, function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class _HelperLibrary(JITCodeLibrary):
    """Holds IR only. The kernel that links it runs the module passes and generates the code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _HelperCompiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        context = self.state.targetctx
        self.state.library = _HelperLibrary(context.codegen(), function.__qualname__)
        self.state.flags.no_compile = True
        result = super().compile_extra(function)
        # Callers find the IR by its entry point, which is only a key without machine code.
        result = result._replace(entry_point=result.fndesc)
        context.insert_user_function(result.entry_point, result.fndesc, [result.library])
        return result


class HelperDispatcher(CPUDispatcher):
    """A function that has no machine code of its own, unless Python calls it."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._options = options
        wrapper_options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
        super().__init__(
            function,
            targetoptions={"nopython": True, **wrapper_options, **options},
            pipeline_class=_HelperCompiler,
        )

    def add_overload(self, result: Any) -> None:
        self.overloads[tuple(result.signature.args)] = result

    @functools.cached_property
    def _standalone_function(self) -> Any:
        return numba.njit(**self._options)(self.py_func)

    def __call__(self, *args: Any) -> Any:
        return self._standalone_function(*args)
