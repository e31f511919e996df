"""Numba's compiler, without the work that it does twice. That shortens a first call.

Numba optimises each function by itself, then again with all that it calls, and makes machine code
for it. A helper that is only ever inlined needs none of that, and a loop needs only the last two.
The methods that do this are private. If a release of Numba renames them, it only compiles slower.
"""

import gc
from functools import partial
from typing import Any

from llvmlite.binding import Linkage
from numba.core.compiler import Compiler

# These look for what no loop has: closures, array expressions, `with` and helpers to paste in.
_IDLE_PASSES = {"inline_closure_likes", "nopython_rewrites", "with_lifting", "inline_inlinables"}


class LeanCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        codegen = self.state.targetctx.codegen()
        library = self.state.library = codegen.create_library(function.__qualname__)
        library.enable_object_caching()
        library._optimize_functions = lambda module: None
        has_modules = hasattr(library, "_final_module") and hasattr(library, "_shared_module")
        if has_modules and getattr(self.state.flags, "forceinline", False):
            library._optimize_final_module = partial(_keep_for_linking, library)
        # Compiling makes so many objects that the collector would scan the user's whole heap.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_collecting:
                gc.enable()

    def define_pipelines(self) -> Any:
        pipelines = super().define_pipelines()
        for pipeline in pipelines:
            pipeline.passes = [
                each for each in pipeline.passes if each[0].name() not in _IDLE_PASSES
            ]
            pipeline.finalize()
        return pipelines


def _keep_for_linking(library: Any) -> None:
    """Set a helper's code aside for its callers, and leave nothing to make machine code from."""
    own, shared = library._final_module, library._final_module.clone()
    library._shared_module = shared
    for module, linkage in ((shared, Linkage.linkonce_odr), (own, Linkage.available_externally)):
        for function in module.functions:
            if not function.is_declaration:
                function.linkage = linkage
