"""A thread's function, as an object file that runs blocks of threads on the host."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from . import header, ir
from .ssa import Function, Instruction, edit_functions
from .thread import HEAP, call_thread, tidy
from .toolchain import clang

_PLAIN = """
define ptr @adbridge_step(ptr %ids, ptr %slots, ptr %vote, ptr %touched, ptr %storage) {{
{call}
  ret ptr null
}}
"""
_COROUTINE = """
define ptr @adbridge_step(ptr %ids, ptr %slots, ptr %vote, ptr %touched, ptr %storage)
    presplitcoroutine {{
begin:
  %coro.id = call token @llvm.coro.id(i32 16, ptr null, ptr null, ptr null)
  %coro.size = call i64 @llvm.coro.size.i64()
  %coro.memory = call ptr @malloc(i64 %coro.size)
  %coro = call ptr @llvm.coro.begin(token %coro.id, ptr %coro.memory)
  %own.ids = alloca [12 x i32]
  call void @llvm.memcpy.p0.p0.i64(ptr %own.ids, ptr %ids, i64 48, i1 false)
  %vote.result = getelementptr i32, ptr %vote, i64 1
{call}
  %coro.last = call i8 @llvm.coro.suspend(token none, i1 true)
  switch i8 %coro.last, label %coro.pause [ i8 1, label %coro.free ]
coro.free:
  %coro.freed = call ptr @llvm.coro.free(token %coro.id, ptr %coro)
  call void @free(ptr %coro.freed)
  br label %coro.pause
coro.pause:
  call void @llvm.coro.end(ptr %coro, i1 false, token none)
  ret ptr %coro
}}
"""
_CONTROL = """
define void @adbridge_resume(ptr %thread) {
  call void @llvm.coro.resume(ptr %thread)
  ret void
}
define zeroext i1 @adbridge_release_if_done(ptr %thread) {
  %done = call i1 @llvm.coro.done(ptr %thread)
  br i1 %done, label %release, label %end
release:
  call void @llvm.coro.destroy(ptr %thread)
  br label %end
end:
  ret i1 %done
}
"""
_STORAGE = """
declare noalias ptr @adbridge_malloc(ptr, i64) nounwind
declare void @adbridge_free(ptr, ptr) nounwind
"""


def emit(
    text: str, name: str, job: dict[str, Any], barriers: bool, folder: Path, lanes: int = 1
) -> bytes:
    """With `lanes`, the function runs that many threads, and takes the table of touched pages. In
    checked mode it takes the table of checks."""
    checked = job["variant"] == "checked"
    more = ["ptr %touched"] if lanes > 1 or checked else []
    call, shared_slot = call_thread(name, job, "%slots", "ptr %shared", "i64 %stride", *more)
    prologue = (
        f"  %shared.at = getelementptr ptr, ptr %slots, i64 {shared_slot}\n"
        "  %shared = load ptr, ptr %shared.at\n"
        "  %bytes.at = getelementptr i64, ptr %shared.at, i64 1\n"
        "  %bytes = load i64, ptr %bytes.at\n"
        f"  %stride = udiv i64 %bytes, {2 ** len(job['steps'])}\n"
    )
    text = tidy(text) + (_COROUTINE if barriers else _PLAIN).format(call=prologue + call)
    outlined = re.findall(r"^define internal .* @(lanes\S+)\(.* noinline", text, re.M)
    text = ir.flatten(ir.with_declarations(text, HEAP), ["adbridge_step", *outlined])
    allocates = "@malloc(" in ir.definition(text, "adbridge_step")[0]
    ids = "%own.ids" if barriers else "%ids"
    text = edit_functions(text, lambda function: _bind(function, ids), "adbridge_step")
    settings = (
        f"#define ADBRIDGE_BARRIERS {barriers:d}\n#define ADBRIDGE_SHARED_SLOT {shared_slot}\n"
        f"#define ADBRIDGE_LANES {lanes}\n#define ADBRIDGE_ALLOCATES {allocates:d}\n"
    )
    headers = ["storage.h", *["checks.h"] * checked, "cpu_driver.h"]
    driver, printed = clang(settings + "".join(map(header, headers)), folder)
    assert driver, printed
    if not barriers:
        text = re.sub(r"(define ptr @adbridge_step\(.*\)).*\{", r"\1 alwaysinline {", text)
    parts = [
        portable(driver),
        (text.replace(" noinline", "") if barriers else text) + _STORAGE,
        _CONTROL,
    ]
    return link(parts, ["adbridge_run", "adbridge_xla"], job)


def portable(text: str) -> str:
    """One of our headers as clang compiled it, ready to link.

    A CPU of its own would forbid inlining, and the wheel has made every function internal.
    """
    text = re.sub(r' "(target-features|target-cpu|tune-cpu)"="[^"]*"', "", tidy(text))
    text = re.sub(r"^@llvm\.(compiler\.)?used = .*\n", "", text, flags=re.M)
    return re.sub(r"^define internal (?=[^(]*@adbridge_)", "define ", text, flags=re.M)


def link(parts: list[str], entries: list[str], job: dict[str, Any]) -> bytes:
    """An optimised object file for the job's processor, which exports only the `entries`."""
    module, *others = map(llvm.parse_assembly, parts)
    for other in others:
        module.link_in(other)
    for function in module.functions:
        if not function.is_declaration and function.name not in entries:
            function.linkage = "internal"
    machine = ir.host_machine(job["cpu"], job["features"])
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    ir.run_passes(module, machine, "O3")
    return bytes(machine.emit_object(module))


def _bind(function: Function, ids: str) -> None:
    """Give the thread its indices and its storage, and make it pause at each barrier."""

    def bound(x: Instruction) -> list[str] | None:
        t = function.fresh() if x.callee else ""
        if x.callee == "adbridge_id":
            at = f"{t} = getelementptr i32, ptr {ids}, {x.operands[0]}"
            return [at, f"{x.name} = load i32, ptr {t}"]
        if x.callee == "adbridge_any_working":
            return [f"{x.name} = load i32, ptr %vote.result"]
        if x.callee in ("malloc", "free"):
            call = f"call {x.type} @adbridge_{x.callee}(ptr %storage, {x.operands[0]})"
            return [f"{x.name} = {call}" if x.name else call]
        if x.callee != "__kmpc_barrier":
            return None
        return [
            f"{t}.voted = load i32, ptr %vote",
            f"{t}.votes = or i32 {t}.voted, {x.operands[1].name}",
            f"store i32 {t}.votes, ptr %vote",
            f"{t}.paused = call i8 @llvm.coro.suspend(token none, i1 false)",
            f"switch i8 {t}.paused, label %coro.pause [ i8 0, label {t} i8 1, label %coro.free ]",
            f"{t}:",
        ]

    function.rewrite(bound)
