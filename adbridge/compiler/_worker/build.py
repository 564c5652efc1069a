"""The `build` job: a kernel with `steps` of differentiation applied, for the CPU or for a GPU."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from . import NoDerivative, cpu, gpu, ir
from .body import Body, compile_body
from .derive import differentiate
from .lanes import Unfit, convert, listing


def run(job: dict[str, Any], folder: Path) -> dict[str, Any]:
    body = compile_body(job, folder)
    answer: dict[str, Any] = {}
    if job["target"] == "cpu":
        code, answer = _for_host(body, job, folder)
    else:
        uses_shared = f"ptr %adbridge.{len(job['leaves'])}," in body.function
        code = gpu.emit(*differentiate(body, job, folder, atomic=True), job, uses_shared)
    (folder / "code").write_bytes(code)
    return answer | {"static_shared": body.static_shared}


def _for_host(body: Body, job: dict[str, Any], folder: Path) -> tuple[bytes, dict[str, Any]]:
    leaves, steps, variant = job["leaves"], job["steps"], job["variant"]
    reason = ""
    if job["width"] > 1:
        try:
            listing.read(body.text, "adbridge_body")  # what fails here need not be derived twice
            # Lanes collide as a GPU's threads do, so they start from the GPU's derivative.
            text, answer = convert.to_lanes(*differentiate(body, job, folder, atomic=True), job)
            return cpu.emit(text, convert.NAME, job, False, folder, answer["lanes"]), answer
        except (Unfit, NoDerivative) as error:
            reason = "it has barriers" if body.barriers else str(error)
        except RuntimeError as error:  # LLVM refused the wide code, which only costs speed
            if variant == "lanes":
                raise
            reason = str(error)
    # An inout's shadow is both read and added to, so cores cannot each have their own.
    inout = any(leaf["given"] and leaf["written"] for leaf in leaves)
    atomic = variant == "atomic" or (inout and "vjp" in steps)
    text, name = differentiate(body, job, folder, atomic)
    slots = dict(enumerate(leaves * 2 ** len(steps)))
    # The first step is the innermost, so its shadows are the sets with odd numbers.
    adjoints = [slot for slot in slots if "vjp" in steps and slot // len(leaves) % 2]
    answer = {
        "lanes": 1,
        "loops": True,
        "used": _mentioned(ir.definition(text, name)[0], len(leaves)),
        "written": [slot for slot, leaf in slots.items() if leaf["written"] or slot in adjoints],
        "sums": [slot for slot in adjoints if not (atomic or slots[slot]["written"])],
    }
    if variant == "checked":
        text = cpu.add_checks(text, leaves)
        leaves.append({"array": True})
    return cpu.emit(text, name, job, body.barriers, folder), answer | {"why_not_lanes": reason}


def _mentioned(function: str, leaves: int) -> list[int]:
    """The slots whose parameters the function uses at all."""
    head, rest = function.split("\n", 1)
    names, used = ir.parameters(head), set(re.findall(ir.NAME, rest))
    del names[leaves :: leaves + 1]  # the shared memory and its shadows
    return [slot for slot, name in enumerate(names) if name in used]
