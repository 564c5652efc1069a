"""A bare kernel's source as plain data, for pickles. This is format 2, whose keys are fixed.

Format 1 has no number, no variables and no omitted names, and its arguments end at `align`. The
first release pickled its fields as the attributes of a private object.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from .._abi.jobs import DeviceSource, KernelArg, ParsedKernel
from .._driver.source import Source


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
        "leaves": [*map(dataclasses.asdict, parsed.args)],
    }
    return {"format": 2, "entry": source.entry, "place": source.place, "parsed": fields}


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
