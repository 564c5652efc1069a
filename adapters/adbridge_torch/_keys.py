"""Calls as strings, which is all that a graph can hold.

A key is JSON. `id` finds the call in the process that made it; it is random, so that PyTorch's
disk caches never serve a graph that was built for another op or another version of this one.
The other fields let a saved program find the op again by name.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable, Sequence

from adbridge import Spec
from adbridge.adapter import Call, restore_call, store_call

_calls: dict[str, Call] = {}


def key_of(call: Call, stored: Call | None = None) -> str:
    """Another call may be `stored` in its place."""

    def make() -> str:
        key = json.dumps({"id": uuid.uuid4().hex, **store_call(stored or call)})
        _calls[key] = call  # graphs that hold the key can live as long as the process
        return key

    return call.related("torch key", make)


def call_for(key: str, specs: Callable[[], Sequence[Spec]]) -> Call:
    if key not in _calls:
        _calls[key] = restore_call(json.loads(key), specs())
    return _calls[key]
