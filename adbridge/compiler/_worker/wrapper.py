"""The C++ that calls a kernel from a flat list of leaves, which all back ends share."""

from __future__ import annotations

import re
from typing import Any

C_TYPES = {
    "bool": "bool",
    "float16": "__half",
    "float32": "float",
    "float64": "double",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


def user_source(job: dict[str, Any]) -> str:
    # Enzyme's wheel adds a function named `entry` to every unit.
    return f'#define entry adbridge_entry\n#line 1 "defines="\n{job["source"]}\n#undef entry\n'


def call_kernel(job: dict[str, Any], pointer: str) -> str:
    """Statements that call the kernel. `pointer.format(i)` points to leaf i's array or number."""
    arguments = f"<{', '.join(job['arguments'])}>" if job["arguments"] else ""
    kernel = re.sub(r"\bentry\b", "adbridge_entry", f"::{job['name']}{arguments}")
    lines = [f"using {name} = {C_TYPES[dtype]};" for name, dtype in job["types"].items()]
    count = job["parameters"]
    for i in range(count):
        lines.append(
            f"adbridge::Argument<adbridge::Parameter<{i}, decltype({kernel})>::type> adbridge_{i};"
        )
    for i, leaf in enumerate(job["leaves"]):
        value = pointer.format(i)
        if not leaf["pointer"]:
            value = f"*(const {C_TYPES[leaf['dtype']]}*){value}"
        lines.append(f"adbridge::set(adbridge_{leaf['parameter']}.value{leaf['path']}, {value});")
    lines.append(f"{kernel}({', '.join(f'adbridge_{i}.value' for i in range(count))});")
    return "\n".join(lines)
