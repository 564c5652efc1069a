"""The `build` job: a kernel with `steps` of differentiation applied, for the CPU or for a GPU."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import checks, cpu, fast_path, gpu, ir, primitives, ssa, sums
from .body import KEEP_SIMPLE, NAME, Body, compile_body, unaliased
from .derive import differentiate
from .lanes import Unfit, convert
from .legalise.pipeline import Legal, legalise
from .unswitch import unswitch

_THREAD = "adbridge_thread"


@dataclass
class Thread:
    """The module with `adbridge_thread`, whose parameters are the leaves and then the shared
    memory, for the values and for each set of shadows. It is the same for every target."""

    text: str
    body: Body
    facts: dict[str, Any]


def run(job: dict[str, Any], folder: Path) -> dict[str, Any]:
    code, answer = emit(make_thread(job, folder), job, folder)
    (folder / "code").write_bytes(code)
    return answer


def make_thread(job: dict[str, Any], folder: Path) -> Thread:
    body, legal, name, leaves = compile_body(job, folder), Legal(), NAME, job["leaves"]
    facts: dict[str, Any] = {}
    if job["steps"]:
        legal = legalise(body, job)
        text, name = differentiate(body, legal, job, folder)
    else:
        text = ir.without_lines(body.text)
    offsets, static = body.shared_layout()
    if job["variant"] == "checked":
        is_array = [leaf["array"] for leaf in leaves] + [True] * len(body.shared)
        function = ssa.functions(text)[NAME]
        facts["pieces"] = checks.instrument(function, is_array)
        placed = zip(body.shared, offsets, strict=True)
        facts["shared"] = [[v.name, at, v.bytes, v.item_bytes] for v, at in placed]
        text = ir.replace(text, NAME, str(function)) + checks.DECLARATION
    dynamic = [len(leaves) + i for i, v in enumerate(body.shared) if v.bytes is None]
    facts |= {
        "static_shared": static,
        "shared_factor": 2 if set(dynamic) & set(legal.widened) else 1,
        "widened": [i for i in legal.widened if i < len(leaves)],
        "runtime_activity": legal.runtime_activity,
        "dropped": legal.dropped,
    }
    text = ir.flatten(text + _caller(name, body, job, legal), [_THREAD], "sroa")
    if job["steps"]:
        text = primitives.declare(ssa.edit_functions(text, fast_path.fold_constants, _THREAD))
        text = ssa.edit_functions(ir.transform(text, "simplify"), fast_path.fold_constants, _THREAD)
        text = primitives.declare(text)
    return Thread(text, body, facts)


def _caller(name: str, body: Body, job: dict[str, Any], legal: Legal) -> str:
    """It finds each shared variable in the block's memory."""
    parameters, lines, arguments = [], [], []
    for copy in range(2 ** len(job["steps"])):
        for i, alone in enumerate(unaliased(job, body.barriers)):
            alone = alone and not (copy and body.barriers) and not legal.runtime_activity
            parameters.append(f"ptr {'noalias' * alone} %array{copy}.{i}")
            arguments.append(f"ptr %array{copy}.{i}")
        parameters.append(f"ptr %shared{copy}")
        for i, offset in enumerate(body.shared_layout()[0]):
            lines.append(
                f"  %variable{copy}.{i} = getelementptr i8, ptr %shared{copy}, i64 {offset}"
            )
            arguments.append(f"ptr %variable{copy}.{i}")
    more = [f"ptr {checks.TABLE}"] * (job["variant"] == "checked")
    head = f"define void @{_THREAD}({', '.join(parameters + more)}) {KEEP_SIMPLE} {{\nstart:"
    return "\n".join(
        [head, *lines, f"  call void @{name}({', '.join(arguments + more)})\n  ret void\n}}\n"]
    )


def _unswitched(text: str) -> str:
    closed = ir.transform(text, "loop_simplify", "lcssa")
    if not unswitch(function := ssa.functions(closed)[_THREAD]):
        return text
    return ir.transform(ir.replace(closed, _THREAD, str(function)), "simplify")


def _lowered(text: str, lanes: bool) -> str:
    text = ssa.edit_functions(text, lambda function: fast_path.add(function, lanes), _THREAD)
    text = primitives.lower(text) + fast_path.DECLARATION
    return ir.transform(text, "instruction_combine", "new_gvn", "aggressive_dce")


def emit(thread: Thread, job: dict[str, Any], folder: Path) -> tuple[bytes, dict[str, Any]]:
    leaves, steps = job["leaves"], job["steps"]
    function = ssa.functions(thread.text)[_THREAD]
    names = [name for name in function.parameters if name.startswith("%array")]
    slots = dict(enumerate(leaves * 2 ** len(steps)))
    # The first step is the innermost, so its shadows are the sets with odd numbers.
    adjoints = [slot for slot in slots if "vjp" in steps and slot // len(leaves) % 2]
    gradients = [slot for slot in adjoints if not slots[slot]["written"]]
    widenable = sums.describe(function, [names[slot] for slot in gradients]) if gradients else {}
    facts = thread.facts | {"long_sums": [[names.index(n), why] for n, why in widenable.items()]}
    reason = "it has barriers"
    if job["width"] > 1 and not thread.body.barriers:
        try:
            text = _lowered(thread.text, lanes=True) if steps else thread.text
            text, answer = convert.to_lanes(text, _THREAD, job, widenable)
            return cpu.emit(text, convert.NAME, job, False, folder, answer["lanes"]), facts | answer
        except Unfit as error:
            reason = str(error)
        except RuntimeError as error:  # LLVM refused the wide code, which only costs speed
            if job["variant"] == "lanes":
                raise
            reason = str(error)
    used = {name for x in function for name in x.uses}
    text, on_host = thread.text, job["target"] == "cpu"
    if steps:
        text = _lowered(_unswitched(text) if on_host and not thread.body.barriers else text, False)
    if widenable:
        has_doubles = "double" in ir.definition(thread.body.text, NAME)[0] or thread.body.rules
        apart = not (on_host and thread.body.barriers)  # a coroutine is slow anyway
        text = sums.allow_float64(text, _THREAD, widenable, apart, bool(has_doubles))
    # An inout's shadow is both read and added to, so cores cannot each have their own.
    inouts = [slot for slot in adjoints if slots[slot]["given"] and slots[slot]["written"]]
    if on_host and job["variant"] != "atomic":
        private = [slot for slot in adjoints if slot not in inouts]
        contended = [name for slot, name in enumerate(names) if slot not in private]
        text = ssa.edit_functions(text, lambda f: sums.without_atomics(f, contended))
    if not on_host:
        return gpu.emit(text, _THREAD, job, bool(thread.body.shared)), facts
    return cpu.emit(text, _THREAD, job, thread.body.barriers, folder), facts | {
        "lanes": 1,
        "loops": True,
        "used": [slot for slot, name in enumerate(names) if name in used],
        "written": [slot for slot, leaf in slots.items() if leaf["written"] or slot in adjoints],
        "sums": [] if job["variant"] == "atomic" else gradients,
        "why_not_lanes": reason if job["width"] > 1 else "",
    }
