"""A derivative runs the kernel again, but nobody wants the kernel's own outputs from it."""

from __future__ import annotations

from ..analysis.objects import Objects, accesses
from ..thread import Thread


def drop_unread_outputs(thread: Thread) -> None:
    """The launch then need not allocate them."""
    function, objects = thread.function, Objects(thread.function)
    if not objects.is_complete():
        return
    pairs, users = (
        zip(function.parameter_names, thread.instance.args, strict=False),
        function.users(),
    )
    unread = {name for name, arg in pairs if arg.is_output}
    for x in function:
        for access in accesses(x):
            if access.reads or (x.name and users[x.name]):
                unread -= objects(access.pointer)
    stores = {x: objects(a.pointer) for x in function for a in accesses(x) if a.writes}
    function.rewrite(lambda x: [] if stores.get(x) and stores[x] <= unread else None)
