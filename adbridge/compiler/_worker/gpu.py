"""A thread's function, as a PTX kernel."""

from __future__ import annotations

import re
from typing import Any

import llvmlite.binding as llvm

from . import NoDerivative, ir, toolchain
from .body import MATH
from .legalise.objects import Objects
from .ssa import Function, Instruction, edit_functions
from .thread import BARRIER, HEAP, ID, WORKING, call_thread, tidy

_REGISTERS = [f"{name}.{axis}" for name in ("tid", "ctaid", "ntid", "nctaid") for axis in "xyz"]
# Not `.aligned`: threads that ended early meet the others from another place in the code.
_BARRIER = (
    'call i32 asm sideeffect "{{ .reg .pred p, q; setp.ne.u32 p, $1, 0; '
    'barrier.red.or.pred q, 0, p; selp.u32 $0, 1, 0, q; }}", "=r,r,~{{memory}}"(i32 {}) convergent'
)
_KERNEL = """
@adbridge_shared = external addrspace(3) global [0 x i8], align 16

define ptx_kernel void @adbridge_kernel(ptr byval([{slots} x i64]) align 8 %slots) convergent {{
start:
  %working = alloca i32
  %allocations = alloca ptr
  store ptr null, ptr %allocations
  %exhausted.at = getelementptr i64, ptr %slots, i64 {flag}
  %shared = addrspacecast ptr addrspace(3) @adbridge_shared to ptr
  %bytes.at = getelementptr i64, ptr %slots, i64 {last}
  %bytes = load i64, ptr %bytes.at
  %stride = udiv i64 %bytes, {copies}
{zero}
{call}
  call void @adbridge_release(ptr %allocations)
  ret void
}}
"""
# A thread lists what it takes from the device's heap, and frees it all when it ends. If the heap is
# full, it sets the flag that the launch passes in the shared memory's slot, and ends at once.
_HEAP = """
define internal void @adbridge_release(ptr %list) {
start:
  %first = load ptr, ptr %list
  br label %test
test:
  %one = phi ptr [ %first, %start ], [ %next, %release ]
  %last = icmp eq ptr %one, null
  br i1 %last, label %done, label %release
release:
  %next = load ptr, ptr %one
  call void @free(ptr %one)
  br label %test
done:
  ret void
}
define internal noalias ptr @adbridge_malloc(ptr %list, ptr %flag.at, i64 %bytes) {
start:
  %total = call i64 @llvm.uadd.sat.i64(i64 %bytes, i64 16)
  %one = call ptr @malloc(i64 %total)
  %failed = icmp eq ptr %one, null
  br i1 %failed, label %give.up, label %note
give.up:
  call void @adbridge_release(ptr %list)
  %flag = load ptr, ptr %flag.at
  store i32 1, ptr %flag
  call void asm sideeffect "exit;", "~{memory}"()
  unreachable
note:
  %next = load ptr, ptr %list
  store ptr %next, ptr %one
  store ptr %one, ptr %list
  %memory = getelementptr i8, ptr %one, i64 16
  ret ptr %memory
}
"""
_ZERO_SHARED = """
  {ids}
  %row = mul i32 %id2, %id7
  %row.y = add i32 %row, %id1
  %row.start = mul i32 %row.y, %id6
  %thread = add i32 %row.start, %id0
  %plane = mul i32 %id6, %id7
  %threads = mul i32 %plane, %id8
  %bytes32 = trunc i64 %bytes to i32
  %words = lshr i32 %bytes32, 2
  br label %zero.test
zero.test:
  %word = phi i32 [ %thread, %start ], [ %next, %zero.store ]
  %more = icmp ult i32 %word, %words
  br i1 %more, label %zero.store, label %zeroed
zero.store:
  %word.at = getelementptr i32, ptr %shared, i32 %word
  store i32 0, ptr %word.at
  %next = add i32 %word, %threads
  br label %zero.test
zeroed:
  %ignored = {barrier}
"""


def emit(text: str, name: str, job: dict[str, Any], uses_shared: bool) -> bytes:
    call, slots = call_thread(name, job, "%slots", "ptr %shared", "i64 %stride")
    ids = "\n  ".join(f"%id{i} = {_register(i)}" for i in range(9))
    text = tidy(text) + _KERNEL.format(
        slots=slots + 2,
        flag=slots,
        last=slots + 1,
        copies=2 ** len(job["steps"]),
        zero=_ZERO_SHARED.format(ids=ids, barrier=_BARRIER.format(1)) if uses_shared else "",
        call=call,
    )
    text += "declare void @adbridge_release(ptr)\n"
    text = ir.flatten(text, ["adbridge_kernel"]).replace(" noinline", "")
    text = edit_functions(text, _bind_memory, "adbridge_kernel")
    text = re.sub(r"^declare void @adbridge_release.*", lambda _: _HEAP, text, flags=re.M)
    text = _use_libdevice(ir.edit(ir.with_declarations(text, HEAP), "adbridge_kernel", _bind))

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    cpu = f"sm_{min(int(job['target'][3:]), toolchain.NEWEST_TARGET)}"
    machine = llvm.Target.from_triple(toolchain.GPU_TRIPLE).create_target_machine(
        cpu, toolchain.PTX_FEATURES, opt=3
    )
    module, library = llvm.parse_assembly(text), llvm.parse_bitcode(toolchain.libdevice())
    for part in module, library:
        part.triple, part.data_layout = toolchain.GPU_TRIPLE, str(machine.target_data)
    module.link_in(library)
    for function in module.functions:
        if not function.is_declaration and function.name != "adbridge_kernel":
            function.linkage = "internal"
    ir.run_passes(module, machine, "global_dead_code_eliminate", "O3")
    ptx: str = machine.emit_assembly(module)
    for unknown in set(re.findall(r"\.extern \.func\s*(?:\([^)]*\))?\s*(\w+)", ptx)) - {
        "malloc",
        "free",
    }:
        raise NoDerivative(f"its derivative needs '{unknown}', which a GPU does not have")
    return ptx.encode()


def _register(which: int) -> str:
    return f"call i32 @llvm.nvvm.read.ptx.sreg.{_REGISTERS[which]}()"


def _bind_memory(function: Function) -> None:
    """Lists the allocations; and a pointer that may be to a local array takes no atomics there."""
    objects = Objects(function)
    local = {x.name for x in function if x.opcode == "alloca"}

    def bound(x: Instruction) -> list[str] | None:
        if x.callee == "free":
            return []
        if x.callee == "malloc":
            given = f"ptr %allocations, ptr %exhausted.at, {x.operands[0]}"
            return [f"{x.name} = call ptr @adbridge_malloc({given})"]
        if x.opcode != "atomicrmw" or x.operation not in ("fadd", "fsub", "xchg"):
            return None
        (pointer, term), t = x.operands, function.fresh()
        if local.isdisjoint(objects(pointer.name)):
            return None
        plain = f"{x.operation} {x.type} {t}.old, {term.name}"
        return [
            f"{t} = call i1 @llvm.nvvm.isspacep.local({pointer})",
            f"br i1 {t}, label {t}.local, label {t}.global",
            f"{t}.local:",
            f"{t}.old = load {x.type}, {pointer}",
            f"{t}.new = {f'freeze {term}' if x.operation == 'xchg' else plain}",
            f"store {x.type} {t}.new, {pointer}",
            f"br label {t}.done",
            f"{t}.global:",
            f"{t}.found = atomicrmw {x.text}",
            f"br label {t}.done",
            f"{t}.done:",
            f"{x.name} = phi {x.type} [ {t}.old, {t}.local ], [ {t}.found, {t}.global ]",
        ]

    function.rewrite(bound)


def _bind(function: str) -> str:
    lines = []
    for n, line in enumerate(function.split("\n")):
        if found := ID.match(line):
            line = f"  {found[1]} = {_register(int(found[2]))}"
        elif found := WORKING.match(line):
            line = f"  {found[1]} = load i32, ptr %working"
        elif found := BARRIER.match(line):
            line = f"  %votes{n} = {_BARRIER.format(found[1])}\n  store i32 %votes{n}, ptr %working"
        # Threads of one GPU need no more than device scope, which has a native instruction.
        lines.append(
            re.sub(
                r'(atomicrmw .*?) (?:syncscope\("\w*"\) )?(monotonic|seq_cst)',
                r'\1 syncscope("device") monotonic',
                line,
            )
        )
    return "\n".join(lines)


def _use_libdevice(text: str) -> str:
    for name in ir.declared(text):
        plain = re.fullmatch(r"llvm\.(\w+)\.f(32|64)(?:\.i32)?", name)
        base = plain[1] + "f" * (plain[2] != "64") if plain else name
        if not MATH.fullmatch(base.replace("powi", "pow")) or re.match(
            "sqrt|floor|ceil|trunc|rint|nearbyint", base
        ):
            continue
        text = text.replace(f"@{name}(", f"@__nv_{base}(")
    return _once(text)


def _once(text: str) -> str:
    """An intrinsic and a C function may have become the same declaration."""
    seen: set[str] = set()

    def first(match: re.Match[str]) -> str:
        repeated = match[1] in seen
        seen.add(match[1])
        return "" if repeated else match[0]

    return re.sub(r"^declare [^@]*@(__nv_\w+)\(.*", first, text, flags=re.M)
