"""Sums a kernel's accesses up, for a launch to judge with its own sizes."""

from __future__ import annotations

from collections.abc import Iterator

from ..._abi.checks import Reach, Site, Space, Summary, Use
from ..analysis.indices import Slicer
from ..analysis.linearity import readers_of_arguments
from ..analysis.objects import UNKNOWN, Access, Objects, accesses
from ..intrinsics.guards import ALARM, TOUCH
from ..ir.function import Line
from ..ir.nodes import Instruction, Value
from ..ir.positions import position_of
from ..ir.types import integer_of
from ..prepare.assertions import is_ptx
from ..thread import Thread
from .partings import find_partings
from .regions import access_bytes, dependences_of, kernel_regions


def mark_accesses(thread: Thread) -> None:
    """Before the optimiser runs, which may drop a load from the kernel and keep it in a derivative.
    A mark would keep a local array out of registers, so those have none."""
    objects = Objects(thread.function)
    unmarked = {*objects.private(), *thread.scalar_parameters, *thread.module.globals}

    def marked(x: Instruction) -> list[Line]:
        own = (a for a in accesses(x) if unmarked.isdisjoint(objects(a.pointer)))
        given = (f"ptr {a.pointer}, i64 {access_bytes(x)}, i1 {str(a.reads).lower()}" for a in own)
        return [*(f"call void @{TOUCH}({operands})" for operands in given), x]

    thread.function.rewrite(marked)


def summarise(thread: Thread) -> Summary:
    return _Summariser(thread).summary()


class _Summariser:
    def __init__(self, thread: Thread) -> None:
        self._thread, self._objects = thread, Objects(thread.function)
        self._scalars, regions = thread.scalar_parameters, kernel_regions(thread)
        self._regions = (*regions.values(),)
        self._numbers = {name: i for i, name in enumerate(regions) if name not in self._scalars}
        if thread.instance.source.triton:  # all its other memory is the compiler's own
            self._numbers = {
                n: i for n, i in self._numbers.items() if i < len(thread.instance.args)
            }
        self._slicer = Slicer(thread.module, thread.function, self._scalars)
        self._dependences = dependences_of(thread, self._objects)
        self._phases = self._dependences.phases()
        named = zip(thread.function.parameter_names, thread.instance.args, strict=False)
        self._outputs = {name for name, arg in named if arg.is_output}

    def summary(self) -> Summary:
        function, slicer, users = self._thread.function, self._slicer, self._thread.function.users()
        found = [(x, access) for x in function for access in accesses(x)]
        marks = [(x, x.operands[0].name, x.operands[1].name) for x in function if x.callee == TOUCH]
        loads = [x for x, _, _ in marks if x.operands[2].name != "false"]
        # A pointer that may be local has no mark.
        local = {name for name, i in self._numbers.items() if self._regions[i].space is Space.LOCAL}
        marks += [
            (x, a.pointer, access_bytes(x)) for x, a in found if local & self._objects(a.pointer)
        ]
        reaches = dict.fromkeys(reach for mark in marks for reach in self._reaches(*mark))
        sites = [site for x, access in found for site in self._sites(x, access)]
        alarms = [x for x in function if x.callee == ALARM]
        assertions = tuple(slicer.path(x) if slicer.is_reducible else () for x in alarms)
        roots = {
            name
            for x, pointer, size in [*marks, *((x, "", "") for x in alarms)]
            for name in (*self._dependences.roots(x, pointer), size)
        }
        steering = self._dependences.slice(roots)
        partings = find_partings(self._thread, slicer)
        relevant = (steering | self._dependences.slice(partings)) & self._scalars.keys()
        written = {o for _, a in found if a.writes for o in self._objects(a.pointer)} | {UNKNOWN}
        return Summary(
            tuple(slicer.nodes),
            self._regions,
            tuple(reaches),
            tuple(sites),
            assertions,
            frozenset(self._scalars[name] for name in relevant),
            any(x.opcode in ("atomicrmw", "cmpxchg") and users[x.name] for x in function),
            self._thread.has_warps,
            frozenset(at for name, at in self._scalars.items() if name not in users),
            any(is_ptx(self._thread, x) for x in alarms),
            self._hiding_floats(),
            readers_of_arguments(self._objects, len(self._thread.instance.args)),
            any(x.name in steering and written & self._objects(a.pointer) for x, a in found),
            self._thread.is_cooperative,
            frozenset(reach.region for x in loads for reach in self._placed(x, x.operands[0].name)),
            tuple(partings.values()),
        )

    def _hiding_floats(self) -> frozenset[int]:
        function, objects = self._thread.function, self._objects
        named = [*zip(function.parameter_names, self._thread.instance.args, strict=False)]
        floats = {name for name, arg in named if arg.is_active}
        active, known = objects.active(floats), function.definitions()
        for x in function:
            made = known.get(x.stored.name) if x.stored else None
            is_cast = made and made.opcode == "bitcast" and made.operands[0].name in active
            if is_cast or (made and made.opcode == "load" and objects.touched(made) & floats):
                active |= objects.touched(x)
        return frozenset(i for i, (name, _) in enumerate(named) if name in active - floats)

    def _placed(self, x: Instruction, pointer: str) -> Iterator[Reach]:
        """In each region that the pointer may be in, but with no size yet."""
        slicer, found = self._slicer, self._objects(pointer)
        if found and found <= self._scalars.keys():
            return
        names = self._numbers if not found or UNKNOWN in found else found & self._numbers.keys()
        path = slicer.path(x) if slicer.is_reducible else ()
        is_clear = slicer.is_reducible and found and UNKNOWN not in found
        offset = slicer.node(Value("ptr", pointer)) if is_clear else slicer.unknown()
        for number in sorted(self._numbers[name] for name in names):
            yield Reach(number, path, offset, 0)

    def _reaches(self, x: Instruction, pointer: str, size: str) -> Iterator[Reach]:
        slicer = self._slicer
        is_clear = slicer.is_reducible or size.isdigit()
        node = slicer.node(Value("i64", size)) if is_clear else slicer.unknown()
        return (reach._replace(bytes=node) for reach in self._placed(x, pointer))

    def _sites(self, x: Instruction, access: Access) -> Iterator[Site]:
        slicer, dependences = self._slicer, self._dependences
        placed = [*self._placed(x, access.pointer)]
        if all(self._regions[reach.region].space is Space.LOCAL for reach in placed):
            return
        block, use = dependences.home[x], dependences.use(x, access)
        is_certain = (
            slicer.is_reducible
            and len(placed) == 1
            and all(slicer.path_has(block, edge) for edge in dependences.controls[block])
        )
        loads = dependences.loads_in(x.stored.name) if x.stored and is_certain else []
        arguments = self._thread.function.parameter_names[: len(self._thread.instance.args)]
        inputs = {*arguments} - self._outputs - self._scalars.keys()
        sources = (y.operands[0] for y in loads if inputs >= (self._objects.touched(y) or {""}))
        facts = (
            position_of(self._thread.module, x),
            self._phases.get(x, frozenset()),
            dependences.depends_on_data(x, access.pointer),
            is_certain,
            use not in (Use.READ, Use.PEEK) or dependences.is_needed(x, self._outputs),
            tuple(map(slicer.node, sources)),
        )
        for region, path, offset, _ in placed:
            if self._regions[region].space is not Space.LOCAL:
                yield Site(region, path, offset, integer_of(access_bytes(x)) or 0, use, *facts)
