"""A bare kernel's source as plain data, for pickles. This is format 3, whose keys are fixed.

In format 2, `checked=` has no `None`. Format 1 also has no number, no variables and no omitted
names, and its arguments end at `align`. Its fields are the attributes of a private object.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._abi.jobs import DeviceSource, KernelArg, ParsedKernel
from .._driver.source import Source

_LEAF = "name parameter path type open bytes width const align rank size_of follows".split()


def store_source(source: Source) -> dict[str, Any]:
    parsed, device = source.parsed, source.parsed.source
    fields = {
        "source": device.text,
        "name": device.name,
        "arguments": device.template_arguments,
        "parameters": device.parameter_count,
        "variables": device.variables,
        "omitted": device.omitted,
        "free": parsed.open_types,
        "line": parsed.line,
        "leaves": [{key: getattr(arg, key) for key in _LEAF} for arg in parsed.args],
    }
    return {"format": 3, "entry": source.entry, "place": source.place, "parsed": fields}


def restore_checked(state: Mapping[str, Any]) -> bool | None:
    """`False` was the default, so an older kernel gets the checks that are the default now."""
    stored = state["_source"]
    is_older = not isinstance(stored, dict) or stored.get("format", 1) < 3
    return (state["_checked"] or None) if is_older else state["_checked"]


def restore_source(stored: Any) -> Source:
    stored = stored if isinstance(stored, dict) else vars(stored)
    fields = stored["parsed"]
    template = tuple(fields["arguments"])
    later = {key: fields.get(key, ()) for key in ("variables", "omitted")}
    device = DeviceSource(
        fields["source"], fields["name"], template, fields["parameters"], (), **later
    )
    args = tuple(KernelArg(**arg) for arg in fields["leaves"])
    parsed = ParsedKernel(device, args, tuple(fields["free"]), fields["line"])
    return Source(stored["entry"], stored["place"], parsed)
