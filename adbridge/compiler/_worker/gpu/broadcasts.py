"""Where one lane stores a warp's total, the pullback has that lane read the cotangent, and pass it
to the others. For a gather, which has no warp, each lane reads it in that lane's place."""

from __future__ import annotations

from contextlib import suppress

from ..._abi.jobs import WARP
from ..analysis.objects import Objects
from ..autodiff.policy import Forward
from ..intrinsics.threads import REDUCTIONS, THREAD_ID
from ..ir import parser
from ..ir.nodes import Instruction
from ..ir.types import number_of
from ..kernel.collectives import LaneNumbers
from ..kernel.nodes import Builder, If, Kernel, Region, replace
from ..kernel.uniformity import Uniformity
from ..rewrite.rematerialise import Declined, Rematerialiser, is_visible
from ..thread import Thread


def read_as_the_sender(thread: Thread, kernel: Kernel, seeds: dict[str, int]) -> None:
    """`seeds` has the exchanges that only read, each with its slot. It gains their copies."""
    sums = [x for x in kernel if REDUCTIONS.get(x.callee) == "fadd"]
    if not (sums and thread.has_whole_warps):
        return
    constant, converges = thread.constant_parameters, thread.instance.converges
    uniformity = Uniformity(kernel, thread.function, constant, True, converges)
    sweep = Forward(kernel, objects := Objects(kernel), constant)
    lanes, changing = LaneNumbers(kernel, uniformity), objects.written()
    for x in kernel:
        lanes.run(x)

    def sender(x: Instruction, width: int) -> int:
        """The only lane of each group whose term may not be 0."""
        term = sweep.definitions.get(name := x.operands[0].name)
        if isinstance(branch := sweep.owners.get(name), If) and term:
            condition = branch.condition
        elif term and term.opcode == "select":
            condition = term.operands[0].name
        else:
            raise Declined
        zeros = [number_of(v.name) == 0 for v in term.operands[-2:]]
        found = {lane % width for lane in lanes.where(condition, zeros[1])}
        if not any(zeros) or len(found) != 1 or width > WARP:
            raise Declined
        return found.pop()

    def received(x: Instruction) -> Region:
        lane, build = sender(x, width := int(x.operands[1].name)), Builder(kernel, [])
        first = build.value(f"and i32 {build.thread_id(0)}, {-width}")
        own = build.value(f"or i32 {first}, {lane}")

        def given(name: str, build: Builder) -> str:
            if uniformity.is_uniform(name) and is_visible(sweep, name, sweep.places[x]):
                return name
            y = sweep.definitions.get(name)
            if y and y.callee == THREAD_ID and y.operands[0].name == "0":
                return own
            if y and name in seeds:
                address = again.value(y.operands[0].name, build, {})
                seeds[copy := build.copy(y.with_operand(0, address))] = seeds[name]
                return copy
            if y and not objects.touched(y).isdisjoint(changing):
                raise Declined
            return ""

        again = Rematerialiser(sweep, given)
        value = again.value(x.operands[0].name, build, {})
        return [*build.region, parser.instruction(f"{x.name} = freeze {x.type} {value}")]

    code = {}
    for x in sums:
        with suppress(Declined):
            code[x] = received(x)
    replace(kernel.body, code)
