"""A bare kernel's source as plain data, for pickles. This is format 1, whose keys are fixed.

The first release pickled the same fields as the attributes of a private object.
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
        "free": parsed.open_types,
        "line": parsed.line,
        "leaves": [*map(dataclasses.asdict, parsed.args)],
    }
    return {"entry": source.entry, "place": source.place, "parsed": fields}


def restore_source(stored: Any) -> Source:
    stored = stored if isinstance(stored, dict) else vars(stored)
    fields = stored["parsed"]
    template = tuple(fields["arguments"])
    device = DeviceSource(fields["source"], fields["name"], template, fields["parameters"], ())
    args = tuple(KernelArg(**arg) for arg in fields["leaves"])
    parsed = ParsedKernel(device, args, tuple(fields["free"]), fields["line"])
    return Source(stored["entry"], stored["place"], parsed)
