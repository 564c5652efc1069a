"""Turns a kernel with tiles into the code of one of its block's threads."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from ..._abi.jobs import WARP
from ..analysis.objects import is_block_move
from ..intrinsics import table
from ..intrinsics.entry import PURE
from ..intrinsics.threads import BARRIER, SHARED_ADDRESS
from ..intrinsics.tiles import (
    DOTS,
    SCANS,
    WITH_HELPERS,
    Kind,
    TileOperation,
    helper_call,
    tile_operation,
)
from ..ir import optimiser, parser
from ..ir.module import Module
from ..ir.nodes import Instruction, Value
from ..ir.types import literal
from ..kernel.lower import lower
from ..kernel.nodes import If, Loop, Region, phi, zero
from ..kernel.structurise import structurise
from ..kernel.verify import verify
from ..thread import Thread
from . import collectives
from .block import Array, Block, Tile
from .collectives import Combiner, Factor, uniform
from .indices import Index
from .plan import Plan
from .simplify import simplify_tiles

_EXTREMES = {Kind.MAX: "maxnum", Kind.MIN: "minnum"}


def distribute_tiles(thread: Thread) -> None:
    program = thread.instance.source.triton
    assert program
    simplify_tiles(kernel := structurise(thread.function))
    block = Block(kernel, program.threads)
    plan = Plan(kernel, program.may_overlap)
    _Distributor(block, plan, not thread.instance.steps, thread.is_for_gpu).region(kernel.body)
    kernel.body = block.prologue.region + block.region
    verify(kernel)
    lower(kernel, thread.function)
    thread.shared = block.shared
    thread.module.declare(f"declare ptr @{SHARED_ADDRESS}(i32) {PURE}")
    if thread.helpers:
        _link_helpers(thread)


def _link_helpers(thread: Thread) -> None:
    called = thread.function.callees()
    for helper in (x for x in Module(thread.helpers).definitions() if x.name in called):
        kinds = ", ".join(parameter.type for parameter in helper.parameters)
        thread.module.declare(f"declare {helper.result} @{helper.name}({kinds})")
    thread.declare_callees()
    thread.module = optimiser.linked(thread.module, thread.helpers)


class _Distributor:
    """A value that is not among the `_tiles` is the same in all threads, and keeps its name."""

    def __init__(self, block: Block, plan: Plan, shows_loads: bool, is_for_gpu: bool) -> None:
        """With `shows_loads`, each element is also loaded by its owner, to no effect. A derivative
        comes to all of them, so the checks must see them all."""
        self._block, self._plan, self._sizes = block, plan, plan.sizes
        self._shows_loads, self._is_for_gpu = shows_loads, is_for_gpu
        self._tiles: dict[str, Tile] = {}
        self._factors: dict[str, Factor] = {}
        self._combined: dict[TileOperation, tuple[Region, list[Tile]]] = {}
        self._mask: Tile | None = None
        self._in_parts: set[str] = set()
        """The sums of which each warp has only its own part."""

    def _tile(self, x: Value, size: int) -> Tile:
        return self._tiles.get(x.name) or uniform(x.type, x.name, size)

    def _define(self, x: Instruction, tile: Tile) -> None:
        """A scalar is computed at once."""
        if tile.size > 1:
            is_due = tile.depth > 0 and x.name in self._plan.kept  # at depth 0 it is in memory
            self._tiles[x.name] = self._block.kept(tile) if is_due else tile
        else:
            self._as_scalar(x, tile.at(self._block.zero))

    def _as_scalar(self, x: Instruction, value: str) -> None:
        """It gives a value another name, which LLVM has no instruction for."""
        self._block.effect(f"{x.name} = select i1 true, {x.type} {value}, {x.type} {value}")

    def _operands(self, x: Instruction) -> list[Tile]:
        return [self._tiles[name] for name in x.uses if name in self._tiles]

    def _element(self, x: Instruction, index: Index) -> Instruction:
        """The same instruction, on one element of each operand."""
        tiles = (name for name in x.uses if name in self._tiles)
        names = {name: self._block.get(self._tiles[name], index) for name in tiles}
        return x.renamed(names).but(name=x.name and self._block.fresh())

    def region(self, region: Region) -> None:
        for node in region:
            if isinstance(node, Loop):
                self._loop(node)
            elif isinstance(node, If):
                (self._masked if self._sizes[node.condition] > 1 else self._branch)(node)
            else:
                self._instruction(node)

    def _instruction(self, x: Instruction) -> None:
        block, operation = self._block, tile_operation(x)
        if operation and operation.kind is not Kind.MAP:
            return self._collective(x, operation)
        if operation:
            text = helper_call(x.type, operation.operands, *operation.numbers)
            x = parser.instruction(f"{x.name} = {text}", x.metadata)
        if x.address:
            return self._access(x)
        if x.callee == BARRIER:
            return block.barrier()
        if x.opcode == "extractvalue":  # `_access` has taken the old value from the pair
            return self._define(x, self._tile(Value(x.type, x.operands[0].name), 1))
        if not (x.name or is_block_move(x)):
            with block.each(self._sizes.of(x)) as index:
                self._where_unmasked(self._element(x, index), index, self._mask)
        elif operands := self._operands(x):
            tile = block.lazy(x.type, self._sizes.of(x), self._copier(x), operands)
            self._define(x, tile)
        else:
            block.region.append(self._for_own_elements(x))
        return None

    def _copier(self, x: Instruction) -> Callable[[Index], str]:
        def at(index: Index) -> str:
            y = self._element(x, index)
            self._block.region.append(y)
            return y.name

        return at

    def _for_own_elements(self, x: Instruction) -> Instruction:
        """Where the program's own memory has a tile in each place, a thread has its elements."""
        block = self._block
        pointer = x.name if x.type == "ptr" or x.opcode == "alloca" else ""
        held = self._sizes.held(x.operands[0].name if is_block_move(x) else pointer)
        if (count := block.owned_count(held)) == 1 or x.opcode in ("select", "freeze"):
            return x
        if x.opcode == "alloca":
            return x.but(type=f"[{count} x {x.type}]")
        for at, v in enumerate(x.operands):
            if v.type in ("i32", "i64"):  # a size, or an index
                scaled = int(v.name) * count if v.name.isdigit() else ""
                x = x.with_operand(at, str(scaled) or block.value(f"mul nsw {v}, {count}"))
        return x

    def _where_unmasked(self, x: Instruction, index: Index, mask: Tile | None) -> str:
        """Gives its result, which is 0 elsewhere."""
        block = self._block
        with block.when(block.get(mask, index)) if mask else nullcontext() as branch:
            block.region.append(x)
            name = x.name
            if x.opcode == "cmpxchg":
                name = block.value(f"extractvalue {x.result_type} {name}, 0")
        if not (branch and name):
            return name
        branch.results.append(phi(name_outside := block.fresh(), x.type, name, zero(x.type)))
        return name_outside

    def _access(self, x: Instruction) -> None:
        assert x.address
        block, plan, size, mask = self._block, self._plan, self._sizes.of(x), self._mask
        is_own, is_used = bool(self._sizes.held(x.address)), bool(x.name and plan.users[x.name])

        def at(index: Index) -> str:
            y = self._element(x, index)
            if is_own and size > block.threads:
                own = f"getelementptr inbounds {x.type}, ptr {x.address}, i32 {block.k.name}"
                y = y.with_operand(x.address_position or 0, block.value(own))
            return self._where_unmasked(y, index, mask)

        if not is_own and plan.needs_barrier(x):
            block.barrier()
        if size == 1 and (is_own or x.opcode == "load"):
            block.region.append(x)
        elif plan.is_steady(x):
            tile = block.lazy(x.type, size, at, [*self._operands(x), *filter(None, [mask])])
            self._define(x, Tile(x.type, size, tile.at, True) if is_own else tile)
            if self._shows_loads:
                with block.each(size) as index:
                    at(index)
        elif size == 1:
            self._by_one_thread(x, at, is_used)
        elif is_used:
            self._tiles[x.name] = block.kept(Tile(x.type, size, at))
        else:
            with block.each(size) as index:
                at(index)

    def _by_one_thread(self, x: Instruction, at: Callable[[Index], str], is_used: bool) -> None:
        block = self._block
        if not is_used:
            is_in_parts = bool(x.stored and x.stored.name in self._in_parts)
            with block.when((block.t % WARP if is_in_parts else block.t) < 1):
                at(block.zero)
            return
        block.exchange()
        old = block.buffer(x.type, 1)
        with block.when(block.t < 1):
            old.store(block.zero, at(block.zero))
        block.barrier()
        self._as_scalar(x, old.load(block.zero))

    def _masked(self, branch: If) -> None:
        block, outer, size = self._block, self._mask, self._sizes[branch.condition]
        condition = self._tile(Value("i1", branch.condition), size)
        for arm, is_negated in zip(branch.regions, ("false", "true"), strict=True):

            def at(index: Index, is_negated: str = is_negated) -> str:
                own = block.value(f"xor i1 {block.get(condition, index)}, {is_negated}")
                return block.value(f"and i1 {own}, {block.get(outer, index)}") if outer else own

            self._mask = block.lazy("i1", size, at, [condition, outer or condition])
            self.region(arm)
        self._mask = outer
        for x in branch.results:
            choice = f"select i1 {branch.condition}, {x.operands[0]}, {x.operands[1]}"
            self._instruction(parser.instruction(f"{x.name} = {choice}"))

    def _split(
        self, phis: Sequence[Instruction]
    ) -> tuple[list[Instruction], dict[Instruction, Array]]:
        """The scalars among them, and the others with an array for each."""
        sizes = {x: self._sizes[x.name] for x in phis}
        arrays = {x: self._block.registers(x.type, size) for x, size in sizes.items() if size > 1}
        return [x for x in phis if x not in arrays], arrays

    def _assign(self, arrays: dict[Instruction, Array], side: int) -> None:
        values = [self._tile(x.operands[side], array.size) for x, array in arrays.items()]
        self._block.assign([*arrays.values()], values)

    def _branch(self, branch: If) -> None:
        scalars, arrays = self._split(branch.results)
        own = If(branch.condition, [], [], scalars)
        for side, arm in enumerate(own.regions):
            with self._block.inside(arm):
                self.region(branch.regions[side])
                self._assign(arrays, side)
        self._block.region.append(own)
        self._tiles |= {x.name: array.tile() for x, array in arrays.items()}

    def _loop(self, loop: Loop) -> None:
        carried, arrays = self._split(loop.carried)
        later = {x.operands[1].name: array for x, array in arrays.items()}
        finals = {
            x: array
            for x in loop.results
            if (array := later.get(x.operands[0].name)) and array.size == self._sizes[x.name]
        }
        results, others = self._split([x for x in loop.results if x not in finals])
        own = Loop(loop.index, [], carried, results, loop.again, loop.count, loop.is_reversed)
        self._assign(arrays, 0)
        self._tiles |= {x.name: array.tile() for x, array in arrays.items()}
        with self._block.inside(own.body):
            self.region(loop.body)
            self._assign(arrays | others, -1)
        self._block.region.append(own)
        self._tiles |= {x.name: array.tile() for x, array in (finals | others).items()}

    def _collective(self, x: Instruction, operation: TileOperation) -> None:
        block, (kind, operands, numbers) = self._block, operation
        if kind is Kind.RANGE:
            found = Tile("i32", numbers[0], lambda index: index.name)
        elif kind in (Kind.REPEAT, Kind.SWAP) and operands[0].name not in self._tiles:
            return self._as_scalar(x, operands[0].name)
        elif kind is Kind.REPEAT:
            found = collectives.repeat(block, self._tiles[operands[0].name], *numbers)
        elif kind is Kind.SWAP and self._plan.is_only_a_factor(x):
            self._factors[x.name] = Factor(self._tiles[operands[0].name], True)
            return None
        elif kind is Kind.SWAP:
            found = collectives.swap(block, self._tiles[operands[0].name], *numbers)
        elif kind is Kind.SHIFT:
            found = collectives.shift(block, self._tile(operands[0], operation.size), *numbers[1:])
        elif kind is Kind.GATHER:
            found = collectives.gather(block, *map(self._tile, operands, numbers))
        elif kind is Kind.SCATTER:
            terms, indices = (self._tile(v, numbers[0]) for v in operands)
            found = collectives.scatter(block, terms, indices, numbers[1])
        elif kind in DOTS:
            batch, rows, length, columns = numbers
            left, right = (
                self._factors.get(v.name) or Factor(self._tile(v, batch * length * other))
                for v, other in zip(operands, (rows, columns), strict=True)
            )
            found = collectives.dot(block, left, right, numbers, kind is Kind.STRONG_DOT)
        elif kind is Kind.SUM and self._may_stay_in_parts(x, numbers):
            self._in_parts.add(x.name)
            terms, adder = self._tile(operands[0], numbers[1]), self._combiner(operation)
            return self._as_scalar(x, collectives.reduce_in_warps(block, terms, adder))
        else:
            found = self._combination(x, operation)
        return self._define(x, found)

    def _may_stay_in_parts(self, x: Instruction, axis: Sequence[int]) -> bool:
        """As for the gradient of a loaded scalar. The kernel's own sums keep their order. On a
        GPU the parts would need atomics."""
        is_whole = axis[0] == axis[2] == 1 and axis[1] >= self._block.threads
        return (
            is_whole and not (self._shows_loads or self._is_for_gpu) and self._plan.is_only_added(x)
        )

    def _combination(self, x: Instruction, operation: TileOperation) -> Tile:
        """A reduction or a scan. All results of one are computed together."""
        block, (kind, operands, numbers) = self._block, operation
        result = numbers[-1] if kind in WITH_HELPERS else 0
        key = operation._replace(numbers=numbers[:-1]) if kind in WITH_HELPERS else operation
        if key not in self._combined or self._combined[key][0] is not block.region:
            given = [self._tile(v, math.prod(numbers[:3])) for v in operands]
            if kind in SCANS:
                found = collectives.scan(block, given, self._combiner(operation), *numbers[1:4])
            else:
                found = collectives.reduce(block, given, self._combiner(operation), *numbers[:3])
            self._combined[key] = block.region, found
        return self._combined[key][1][result]

    def _combiner(self, operation: TileOperation) -> Combiner:
        block, (kind, operands, numbers) = self._block, operation
        if kind in (Kind.SUM, Kind.CUMSUM):
            return Combiner(lambda x: [block.value(f"fadd contract {x[0]}, {x[1].name}")], "-0.0")
        if kind in _EXTREMES:
            nan = literal(operands[0].type, math.nan)
            return Combiner(lambda x: [block.value(table.call(_EXTREMES[kind], x))], nan)

        def chain(given: Sequence[Value]) -> list[str]:
            kept, factor = (block.value(table.call("product", [x, given[3]])) for x in given[:2])
            return [block.value(f"fadd contract {given[2]}, {kept}"), factor]

        def combine(given: Sequence[Value]) -> list[str]:
            calls = (helper_call(v.type, given, numbers[-2], at) for at, v in enumerate(operands))
            return [*map(block.value, calls)]

        return Combiner(chain if kind is Kind.RECUR else combine)
