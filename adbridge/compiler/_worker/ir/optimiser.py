"""LLVM's own passes and its verifier, through llvmlite."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache
from typing import Any

import llvmlite.binding as llvm

from ..._abi.dtypes import FLOATS
from .module import Module
from .syntax import sequence_parts
from .types import size_of

_KEEP_ALIVE = "@llvm.used", "@llvm.compiler.used"
_SIMPLIFYING = "simplify", "simplify_gently", "unroll"


@cache
def host_machine(cpu: str = "", features: str = "", triple: str = "") -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # LLVM 22.1 folds a `select` into a masked load, and moves the load past any store between
    # them. So its loop vectoriser must make no masked loads, and lanes freeze theirs.
    llvm.set_option("adbridge", "-enable-if-conversion=false")
    # With this, its NewGVN does not always reach a fixed point, and aborts.
    llvm.set_option("adbridge", "-enable-phi-of-ops=false")
    target = llvm.Target.from_triple(triple or llvm.get_process_triple())
    return target.create_target_machine(cpu=cpu, features=features, opt=3, jit=True)


@lru_cache(1)
def _allow_duplication(allowed: bool) -> None:
    """Whether LLVM may duplicate code into branches, and join two sums in one of vectors.
    Differentiation and lanes prefer plain diamonds and scalars."""
    llvm.set_option("adbridge", f"-jump-threading-threshold={6 * allowed}")
    llvm.set_option("adbridge", f"-enable-pre={allowed:d}")
    llvm.set_option("adbridge", f"-enable-load-pre={allowed:d}")
    llvm.set_option("adbridge", f"-disable-vector-combine={not allowed:d}")


@lru_cache(1)
def _allow_new_counters(allowed: bool) -> None:
    """Whether LLVM may widen a loop's counter, and rewrite its test."""
    llvm.set_option("adbridge", f"-indvars-widen-indvars={allowed:d}")
    llvm.set_option("adbridge", f"-disable-lftr={not allowed:d}")


@lru_cache(1)
def _follow_all_uses(allowed: bool) -> None:
    """By default LLVM takes a pointer with 100 uses to have escaped."""
    most = 20000 if allowed else 100
    llvm.set_option("adbridge", f"-capture-tracking-max-uses-to-explore={most}")


@lru_cache(1)
def _unroll_only_short_loops(is_so: bool) -> None:
    """The other numbers are LLVM's own."""
    llvm.set_option("adbridge", f"-unroll-full-max-count={8 if is_so else 2**32 - 1}")
    llvm.set_option("adbridge", f"-unroll-threshold={200 if is_so else 300}")
    llvm.set_option("adbridge", f"-unroll-allow-peeling={not is_so:d}")


def run_passes(module: Any, machine: Any, *passes: str, follows_all_uses: bool = False) -> None:
    """A name is one of llvmlite's passes; "O3" is the whole pipeline; and "simplify" is that with
    no vectorisation and no duplicated code, for code that has more stages to go through. "O0" does
    only what must be done, such as splitting a coroutine into its functions. "simplify_gently" also
    leaves the loops' counters as they are, and "unroll" also unrolls short loops."""
    _follow_all_uses(follows_all_uses)
    for name in passes:
        options = llvm.create_pipeline_tuning_options(speed_level=0 if name == "O0" else 3)
        options.loop_vectorization = options.slp_vectorization = name == "O3"
        options.loop_unrolling, options.loop_interleaving = name in ("O3", "unroll"), name == "O3"
        _unroll_only_short_loops(name == "unroll")
        builder = llvm.create_pass_builder(machine, options)
        _allow_duplication(name not in _SIMPLIFYING)
        _allow_new_counters(name != "simplify_gently")
        if name in ("O0", "O3", *_SIMPLIFYING):
            manager = builder.getModulePassManager()
        else:
            manager = llvm.create_new_module_pass_manager()
            getattr(manager, f"add_{name}_pass")()
        manager.run(module, builder)


@contextmanager
def parsed(*texts: str) -> Iterator[list[Any]]:
    """Modules that can be linked. They get a context of their own, as LLVM's global one would keep
    their constants for ever, and rename the named types of later modules."""
    with llvm.create_context() as context, ExitStack() as modules:
        yield [modules.enter_context(llvm.parse_assembly(text, context)) for text in texts]


def _for_host(module: Module | str) -> str:
    """With the host's data layout, which is a GPU's too."""
    host = host_machine()
    return f'target datalayout = "{host.target_data}"\ntarget triple = "{host.triple}"\n{module}'


def verify(text: str) -> None:
    """Raises `RuntimeError` with LLVM's message unless the module is well formed."""
    with parsed(text) as (loaded,):
        loaded.verify()


def optimised(module: Module | str, *passes: str) -> Module:
    """The module after these passes, with a name for every value."""
    with parsed(_for_host(module)) as (loaded,):
        return _after_passes(loaded, *passes)


def _after_passes(loaded: Any, *passes: str) -> Module:
    loaded.verify()
    run_passes(loaded, host_machine(), *passes, "instruction_namer")
    return Module(str(loaded))


def linked(module: Module, library: str) -> Module:
    with parsed(_for_host(module), _for_host(library)) as (loaded, other):
        loaded.link_in(other)
        return _after_passes(loaded)


def release_unused(module: Module) -> None:
    """Let the optimiser delete what was marked as used."""
    for name in _KEEP_ALIVE:
        module.globals.pop(name, None)


def inlined(module: Module, roots: Collection[str], *passes: str) -> Module:
    """Inline all that the `roots` call, but for each other, and drop everything else."""
    release_unused(module)
    module.remove_attributes(["noinline", "optnone", "cold", "alwaysinline"])
    with parsed(_for_host(module)) as (loaded,):
        for function in loaded.functions:
            if not function.is_declaration:
                is_root = function.name in roots
                function.linkage = "external" if is_root else "internal"
                function.add_function_attribute("noinline" if is_root else "alwaysinline")
        for variable in loaded.global_variables:
            if not variable.is_declaration and not variable.name.startswith("llvm."):
                variable.linkage = "internal"
        before = "always_inliner", "global_dead_code_eliminate"
        return _after_passes(loaded, *before, *passes, "strip_dead_prototype")


@contextmanager
def _type_in(module: Module, kind: str) -> Iterator[Any]:
    types = "".join(f"{name} = type {fields}\n" for name, fields in module.types.items())
    with parsed(_for_host(f"{types}@it = external global {kind}")) as (loaded,):
        yield loaded.get_global_variable("it").global_value_type


def field_offset(module: Module, struct: str, field: int) -> int:
    with _type_in(module, struct) as loaded:
        return int(host_machine().target_data.get_element_offset(loaded, field))


def allocation_size(module: Module, kind: str) -> int:
    """The bytes that any type of this module takes, with its padding."""
    parts = sequence_parts(kind)
    if parts and kind[0] == "[":
        return parts[0] * allocation_size(module, parts[1])
    if kind in ("i8", "i16", "i32", "i64", "ptr", *FLOATS):
        return size_of(kind)
    with _type_in(module, kind) as loaded:
        return int(host_machine().target_data.get_abi_size(loaded))
