"""What both targets need to call a thread's function.

A launch passes 8-byte *slots*: one for each leaf, holding an array's address or a number itself;
the same again for each set of shadows; then the address and the size of the shared memory.
"""

from __future__ import annotations

import re
from typing import Any

from . import ir

HEAP = "declare noalias ptr @malloc(i64)\n", "declare void @free(ptr)\n"
ID = re.compile(rf" +({ir.NAME}) = (?:tail )?call .*@adbridge_id\(i32 (?:\w+ )*(\d+)\)")
WORKING = re.compile(rf" +({ir.NAME}) = (?:tail )?call .*@adbridge_any_working\(")
BARRIER = re.compile(r" +(?:tail )?call .*@__kmpc_barrier\(.* (\S+)\)")


def call_thread(
    name: str, job: dict[str, Any], slots: str, shared: str, stride: str, *more: str
) -> tuple[str, int]:
    """IR that calls the function, and the number of slots that it reads."""
    leaves, lines, arguments = job["leaves"], [], []
    copies = 2 ** len(job["steps"])
    for copy in range(copies):
        for i, leaf in enumerate(leaves):
            slot = copy * len(leaves) + i
            lines.append(f"  %slot{slot} = getelementptr ptr, ptr {slots}, i64 {slot}")
            if leaf["array"]:
                lines.append(f"  %array{slot} = load ptr, ptr %slot{slot}")
            arguments.append(f"ptr %{'array' if leaf['array'] else 'slot'}{slot}")
        lines.append(f"  %offset{copy} = mul {stride}, {copy}")
        lines.append(f"  %shared{copy} = getelementptr i8, {shared}, i64 %offset{copy}")
        arguments.append(f"ptr %shared{copy}")
    lines.append(f"  call void @{name}({', '.join([*arguments, *more])})")
    return "\n".join(lines), copies * len(leaves)


def tidy(text: str) -> str:
    """Lift the limits that kept the code simple for the stages before."""
    text = re.sub(r' (noimplicitfloat|optsize|"no-builtins")(?= )', "", text)
    return re.sub(r"^(attributes #\d+ = \{) \}", r"\1 nounwind }", text, flags=re.M)
