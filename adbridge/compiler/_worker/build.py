"""The `build` job: a kernel with `steps` of differentiation applied, for the CPU or for a GPU."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from . import cpu, gpu
from .body import compile_body
from .derive import differentiate


def run(job: dict[str, Any], folder: Path) -> dict[str, Any]:
    body = compile_body(job, folder)
    uses_shared = f"ptr %adbridge.{len(job['leaves'])}," in body.function
    text, name = differentiate(body, job, folder)
    if job["checked"]:
        text = cpu.add_checks(text, job["leaves"])
        job["leaves"].append({"array": True})
    if job["target"] == "cpu":
        code = cpu.emit(text, name, job, body.barriers, folder)
    else:
        code = gpu.emit(text, name, job, uses_shared)
    (folder / "code").write_bytes(code)
    return {"static_shared": body.static_shared}
