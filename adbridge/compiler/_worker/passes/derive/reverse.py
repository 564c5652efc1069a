"""What only reverse mode needs before Enzyme, and what it must mend afterwards."""

from __future__ import annotations

from ...._abi.dtypes import FLOATS
from ...._abi.refusals import NoDerivative
from ...ir import cfg, parser
from ...ir.function import Function, Line
from ...ir.nodes import Instruction
from ...ir.types import integer_of, number_of
from ...thread import Thread
from .step import ZERO, Step

_SHORT = 256


def widen_running_totals(step: Step) -> None:
    """A float32 that a loop takes from outside goes in by way of float64, so that its gradient is
    summed in that over the iterations. Adding an active zero keeps the optimiser off the detour.

    A loop that stores nothing is left alone: it is a float32 sum of that length itself. So is one
    that is known to be short.
    """
    function, active = step.function, step.active
    home = {x.name: block for block, code in function.blocks.items() for x in code}
    known, detours = function.definitions(), {}
    uses: dict[Instruction, set[str]] = {}
    for loop in map(set, cfg.loops(function)):
        code = [x for block in loop for x in function.blocks[block]]
        if any(x.stored and x.type == "float" for x in code) and not _is_short(function, loop):
            for x in (x for x in code if x.opcode != "phi"):
                outer = {n for n in x.uses if n in active and n in home and home[n] not in loop}
                uses.setdefault(x, set()).update(
                    n for n in outer if known[n].type == "float" and known[n].opcode != "alloca"
                )
    for name in sorted({name for names in uses.values() for name in names}):
        detours[name] = wide = function.fresh()
        code = function.blocks[home[name]]
        after = max(code.index(known[name]) + 1, sum(x.opcode == "phi" for x in code))
        lines = (
            f"{wide}.plain = fpext float {name} to double",
            f"{wide} = fadd double {wide}.plain, {ZERO}double",
        )
        code[after:after] = map(parser.instruction, lines)

    def narrowed(x: Instruction) -> list[str | Instruction]:
        names = {name: function.fresh() for name in sorted(uses.get(x, ()))}
        lines = [f"{new} = fptrunc double {detours[old]} to float" for old, new in names.items()]
        return [*lines, x.renamed(names)]

    function.rewrite(narrowed)


def _is_short(function: Function, loop: set[str]) -> bool:
    """Whether it has no loop inside, and counts by 1 between two small constants."""
    known, leaving = function.definitions(), cfg.exits(function, loop)
    if len(leaving) != 1 or len([*cfg.loops(function, loop)]) > 1:
        return False
    test = known.get(function.blocks[leaving[0][0]][-1].operands[0].name)
    step = known.get(test.operands[0].name) if test and test.operation == "eq" else None
    if not (test and step and step.opcode == "add" and step.operands[1].name == "1"):
        return False
    counter = known.get(step.operands[0].name)
    ends = [
        test.operands[1],
        *(counter.operands if counter and counter.opcode == "phi" else step.operands),
    ]
    return all(v.name == step.name or integer_of(v.name) in range(_SHORT + 1) for v in ends)


def hide_recurrences(step: Step) -> None:
    """Enzyme has short cuts for a loop's `a = c ? b : a` and `a /= b`, which are wrong if the loop
    also uses each `a`. Adding an active zero hides the pattern."""
    function, active = step.function, step.active
    known, users = function.definitions(), function.users()
    around = {
        x: set(loop) for loop in cfg.loops(function) for b in loop for x in function.blocks[b]
    }
    home = {x: block for block, code in function.blocks.items() for x in code}

    def hidden(x: Instruction) -> list[str | Instruction] | None:
        if x.opcode not in ("select", "fdiv") or x.name not in active or x not in around:
            return None
        phis = [known[n] for n in x.uses if n in active and n in known and known[n].opcode == "phi"]
        phis = [phi for phi in dict.fromkeys(phis) if x.name in phi.uses]
        others = [
            y
            for y in users[x.name]
            if y not in phis and (y.name in active or y.stored)
            if any(home[y] in around.get(phi, ()) for phi in phis)
        ]
        if x.opcode == "select" and not others and len(phis) == 1:
            return None  # a plain running maximum, for which the short cut stores nothing
        names = {phi.name: function.fresh() for phi in phis}
        sums = [f"{new} = fadd {x.type} {old}, {ZERO}{x.type}" for old, new in names.items()]
        return [*sums, x.renamed(names)]

    function.rewrite(hidden)


def mark_stores(step: Step) -> None:
    """The reverse of a store reads the shadow and zeroes it. Where a warp's threads all store the
    same value, each would read it first, and count the gradient again. `volatile`, which no kernel
    here has of its own, passes on to those two steps, so that `exchange_marked` finds them."""
    function, objects = step.function, step.thread.objects()

    def marked(x: Instruction) -> list[Line] | None:
        if x.opcode != "store" or x.type not in FLOATS:
            return None
        local = objects(x.operands[1].name).isdisjoint(function.parameter_names)
        return None if local else [x.but(flags=("volatile",))]

    function.rewrite(marked)


def refuse_lost_values(step: Step) -> None:
    """Enzyme was given no undefined value, so one in an address or a sum is its own mistake."""
    for x in step.function:
        is_undefined = any(operand.name in ("undef", "poison") for operand in x.operands)
        if is_undefined and x.opcode in ("getelementptr", "load", "br", "icmp", "fadd", "fmul"):
            raise NoDerivative("Enzyme loses track of a loop in it. Simplify its nested loops")


def exchange_marked(thread: Thread) -> None:
    """Make each marked read of a shadow, and the store that zeroes it, one atomic exchange."""
    changes: dict[Instruction, list[Line]] = {}
    for code in thread.function.blocks.values():
        marked = [x for x in code if "volatile" in x.flags]
        for i, x in enumerate(marked):
            if x.opcode != "load":
                changes.setdefault(x, [x.but(flags=())])
                continue
            later = (y for y in marked[i:] if y not in changes and y.opcode == "store")
            store = next((y for y in later if _zeroes(y, x)), None)
            if store is None:
                raise NoDerivative("the reverse of one of its stores cannot be made atomic")
            exchange = f"{x.name} = atomicrmw xchg {x.operands[0]}, {store.stored} monotonic"
            changes[x], changes[store] = [", ".join([exchange, *x.options])], []
    thread.function.rewrite(changes.get)
    thread.function.rewrite(_naturally_aligned)


def _naturally_aligned(x: Instruction) -> list[Instruction] | None:
    """A float that was copied among bytes states no alignment, and then has no atomic operation."""
    if x.opcode == "atomicrmw" and x.alignment == 1:
        return [x.but(options=tuple(o for o in x.options if not o.startswith("align")))]
    return None


def _zeroes(store: Instruction, load: Instruction) -> bool:
    same_place = (store.address, store.type) == (load.address, load.type)
    return same_place and number_of(store.operands[0].name) == 0
