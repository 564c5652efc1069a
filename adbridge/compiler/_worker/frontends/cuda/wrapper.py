"""The C++ that calls a kernel from a flat list of arguments, for clang and for NVRTC."""

from __future__ import annotations

import re

from ...._abi.dtypes import DTYPES
from ...._abi.jobs import DeviceSource, Instance


def user_source(source: DeviceSource) -> str:
    # Enzyme's wheel adds a function named `entry` to every unit.
    return f'#define entry adbridge_entry\n#line 1 "defines="\n{source.text}\n#undef entry\n'


def without_rules(source: DeviceSource) -> str:
    """Macros that leave each function in `rules=` as the user wrote it."""
    return "".join(f"#define ADBRIDGE_RULE_{i}(...)\n" for i in range(len(source.rules)))


def template_id(source: DeviceSource) -> str:
    """The kernel's qualified name, with its template arguments."""
    arguments = ", ".join(source.template_arguments)
    return f"::{source.name}{arguments and f'<{arguments}>'}"


def call_kernel(instance: Instance, pointer: str) -> str:
    """Statements that call the kernel. `pointer.format(i)` points to argument i's data."""
    kernel = re.sub(r"\bentry\b", "adbridge_entry", template_id(instance.source))
    lines = [f"using {name} = {DTYPES[dtype].cuda};" for name, dtype in instance.types]
    count = instance.source.parameter_count
    for i in range(count):
        lines.append(
            f"adbridge::Argument<adbridge::Parameter<{i}, decltype({kernel})>::type> adbridge_{i};"
        )
    for i, arg in enumerate(instance.args):
        value, declared = pointer.format(i), arg.declared
        if not declared.width:
            value = f"*(const {DTYPES[arg.dtype].cuda}*){value}"
        lines.append(f"adbridge::set(adbridge_{declared.parameter}.value{declared.path}, {value});")
    lines.append(f"{kernel}({', '.join(f'adbridge_{i}.value' for i in range(count))});")
    return "\n".join(lines)
