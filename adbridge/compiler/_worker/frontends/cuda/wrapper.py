"""The C++ that calls a kernel from a flat list of arguments, for clang and for NVRTC."""

from __future__ import annotations

import re

from ...._abi.dtypes import DTYPES, FLOAT_DTYPES
from ...._abi.jobs import DeviceSource, Instance

FOR_TORCH = "ADBRIDGE_FOR_TORCH"
"""The device code has this word if the source included a header of PyTorch's."""
_USING_STD = re.compile(r"\busing[ \t]+namespace[ \t]+std[ \t]*;")
ACCESSOR_DATA = ".adbridge_data"


def user_source(source: DeviceSource) -> str:
    text = _USING_STD.sub("using namespace adbridge::standard;", source.text)
    return f'#line 1 "defines="\n{text}\n'


def without_rules(source: DeviceSource) -> str:
    """Macros that leave each function in `rules=` as the user wrote it."""
    return "".join(f"#define ADBRIDGE_RULE_{i}(...)\n" for i in range(len(source.rules)))


def template_id(source: DeviceSource) -> str:
    """The kernel's qualified name, with its template arguments."""
    arguments = ", ".join(source.template_arguments)
    return f"::{source.name}{arguments and f'<{arguments}>'}"


def type_for(source: DeviceSource, parameter: str, dtype: str) -> str:
    """What an open type parameter becomes. PyTorch's dispatch macros call theirs `scalar_t`. Under
    another name, its class differs from CUDA's only for code that names that class."""
    if FOR_TORCH in source.text and dtype in FLOAT_DTYPES and (own := FLOAT_DTYPES[dtype].torch):
        is_named = re.search(rf"\b{own.removeprefix('at::')}\b", source.text)
        return own if parameter == "scalar_t" or is_named else DTYPES[dtype].cuda
    return DTYPES[dtype].cuda


def kernel_by_name(instance: Instance) -> tuple[str, str]:
    """Declarations to follow the source, and an expression that then names the kernel."""
    source, types = instance.source, {name: f"adbridge_{name}" for name, _ in instance.types}
    aliases = (f"using {types[x]} = {type_for(source, x, dtype)};\n" for x, dtype in instance.types)
    return "".join(aliases), re.sub(r"\w+", lambda x: types.get(x[0], x[0]), template_id(source))


def open_types(instance: Instance) -> list[str]:
    """Declarations that settle the template's open types."""
    source = instance.source
    return [f"using {name} = {type_for(source, name, dtype)};" for name, dtype in instance.types]


def _element(dtype: str) -> str:
    """A type of that size. NVRTC knows the 16-bit floats only if the source mentions them."""
    return "short" if DTYPES[dtype].bytes == 2 else DTYPES[dtype].cuda


def call_kernel(instance: Instance, pointer: str) -> str:
    """Statements that call the kernel. `pointer.format(i)` points to argument i's data."""
    source, count = instance.source, instance.source.parameter_count
    kernel, lines = template_id(source), open_types(instance)
    for i in range(count):
        lines.append(
            f"adbridge::Argument<adbridge::Parameter<{i}, decltype({kernel})>::type> adbridge_{i};"
        )
    holders = [f"adbridge_{i}.value" for i in range(count)] + [f"::{v}" for v in source.variables]
    strides, positions = [], {arg.declared.name: i for i, arg in enumerate(instance.args)}
    for i, arg in enumerate(instance.args):
        value, declared = pointer.format(i), arg.declared
        if declared.parameter < 0:
            continue
        field = holders[declared.parameter] + declared.path
        if not declared.width:
            value = f"*(const {DTYPES[arg.dtype].cuda}*){value}"
        if declared.into:
            array = instance.args[at := positions[declared.into]]
            value = f"({_element(array.dtype)}*){pointer.format(at)} + {value}"
        lines.append(f"adbridge::set({field}, {value});")
        if declared.rank:
            it = field.removesuffix(ACCESSOR_DATA)
            strides.append(f"adbridge::set_strides({it}.adbridge_sizes, {it}.adbridge_strides);")
    return "\n".join([*lines, *strides, f"{kernel}({', '.join(holders[:count])});"])
