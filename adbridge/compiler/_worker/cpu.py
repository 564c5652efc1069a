"""A thread's function, as an object file that runs blocks of threads on the host."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from . import header, ir
from .thread import BARRIER, ID, WORKING, call_thread, tidy
from .toolchain import clang

_PLAIN = """
define ptr @adbridge_step(ptr %ids, ptr %slots, ptr %vote, ptr %touched) {{
{call}
  ret ptr null
}}
"""
_COROUTINE = """
define ptr @adbridge_step(ptr %ids, ptr %slots, ptr %vote, ptr %touched) presplitcoroutine {{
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


def emit(
    text: str, name: str, job: dict[str, Any], barriers: bool, folder: Path, lanes: int = 1
) -> bytes:
    """With `lanes`, the function runs that many threads, and takes the table of touched pages."""
    more = ["ptr %touched"] if lanes > 1 else []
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
    for function, declaration in ("malloc", "ptr @malloc(i64)"), ("free", "void @free(ptr)"):
        if not re.search(rf"^declare .*@{function}\(", text, re.M):
            text += f"declare {declaration}\n"
    text = ir.flatten(text, ["adbridge_step", *outlined])
    text = ir.edit(text, "adbridge_step", lambda f: _bind(f, "%own.ids" if barriers else "%ids"))
    settings = (
        f"#define ADBRIDGE_BARRIERS {barriers:d}\n#define ADBRIDGE_SHARED_SLOT {shared_slot}\n"
        f"#define ADBRIDGE_LANES {lanes}\n"
    )
    driver, printed = clang(settings + header("cpu_driver.h"), folder)
    assert driver, printed
    entries = ["adbridge_run", "adbridge_xla"]
    driver = tidy(ir.flatten(driver, [*entries, "adbridge_check"])).replace(" noinline", "")
    if not barriers:
        text = re.sub(r"(define ptr @adbridge_step\(.*\)).*\{", r"\1 alwaysinline {", text)
    return link(
        [driver, text.replace(" noinline", "") if barriers else text, _CONTROL], entries, job
    )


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
    ir.run_passes(module, machine)
    return bytes(machine.emit_object(module))


def _bind(function: str, ids: str) -> str:
    """Give the thread its indices, and make each barrier a point where it pauses."""
    lines, label, moved = [], "", {}
    for n, line in enumerate(function.split("\n")):
        if found := re.match(r'([-\w.$]+|"[^"]*"):', line):
            label = found[1]
        elif found := ID.match(line):
            lines.append(f"  %id.at{n} = getelementptr i32, ptr {ids}, i64 {found[2]}")
            line = f"  {found[1]} = load i32, ptr %id.at{n}"
        elif found := WORKING.match(line):
            line = f"  {found[1]} = load i32, ptr %vote.result"
        elif found := BARRIER.match(line):
            moved[f"%{label}"] = f"%resumed{n}"
            line = (
                f"  %voted{n} = load i32, ptr %vote\n"
                f"  %votes{n} = or i32 %voted{n}, {found[1]}\n"
                f"  store i32 %votes{n}, ptr %vote\n"
                f"  %paused{n} = call i8 @llvm.coro.suspend(token none, i1 false)\n"
                f"  switch i8 %paused{n}, label %coro.pause "
                f"[ i8 0, label %resumed{n} i8 1, label %coro.free ]\n"
                f"resumed{n}:"
            )
        elif found := re.match(
            rf"( +{ir.NAME} = [su](?:div|rem) (?:exact )?(i\d+) \S+), (%\S+)$", line
        ):
            # Dividing by zero gives some number on a GPU; here it would end the process.
            lines.append(f"  %zero{n} = icmp eq {found[2]} {found[3]}, 0")
            lines.append(f"  %divisor{n} = select i1 %zero{n}, {found[2]} 1, {found[2]} {found[3]}")
            line = f"{found[1]}, %divisor{n}"
        lines.append(line)
    # A phi names the block that jumps to it, which after a split is the last part.
    return re.sub(rf", ({ir.NAME}) \]", lambda m: f", {moved.get(m[1], m[1])} ]", "\n".join(lines))


def add_checks(text: str, leaves: list[dict[str, Any]]) -> str:
    """Send every access to an array or to shared memory through `adbridge_check`.

    The function gets one more leaf: the table of regions.
    """
    names, table = [f"%adbridge.{i}" for i in range(len(leaves) + 1)], "%adbridge.table"
    arrays = [leaf["array"] for leaf in leaves] + [True]
    regions = {name: i for i, name in enumerate(names) if arrays[i]}

    def instrument(function: str) -> str:
        origins, lines = ir.Origins(function), []
        for n, line in enumerate(function.split("\n")):
            for k, access in enumerate(ir.accesses(line)):
                found = origins(access.pointer)
                if found and found <= regions.keys():
                    region = regions[found.pop()] if len(found) == 1 else -1
                    safe = f"%checked{n}.{k}"
                    lines.append(
                        f"  {safe} = call ptr @adbridge_check(ptr {access.pointer}, "
                        f"i64 {access.size}, i64 {region}, ptr {table})"
                    )
                    line = re.sub(rf"{re.escape(access.pointer)}(?![-\w.$])", safe, line, count=1)
                    if "@llvm.mem" in line:  # the scratch memory is small: skip a bad block copy
                        lines.append(f"  {safe}.same = icmp eq ptr {safe}, {access.pointer}")
                        size = re.findall(r"(\S+), i1 ", line)[-1]
                        lines.append(f"  {safe}.size = select i1 {safe}.same, i64 {size}, i64 0")
                        line = line.replace(f"{size}, i1 ", f"{safe}.size, i1 ")
            lines.append(
                line.replace("getelementptr inbounds nuw", "getelementptr").replace(
                    "getelementptr inbounds", "getelementptr"
                )
            )
        typed = ", ".join(f"ptr {name}" for name in [*names[:-1], table, names[-1]])
        return "\n".join([f"define void @adbridge_body({typed}) {{", *lines[1:]])

    return (
        ir.edit(text, "adbridge_body", instrument)
        + "declare ptr @adbridge_check(ptr, i64, i64, ptr)\n"
    )
