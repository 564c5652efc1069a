"""The body of a Triton function: its variables, branches and loops."""

from __future__ import annotations

import itertools
import keyword
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from ...._abi.checks import Alarm
from ...._abi.dtypes import DTYPES, WIDER
from ...._abi.jobs import TileNumbers
from ...intrinsics.guards import ALARM
from ...intrinsics.threads import BARRIER, THREAD_ID
from ...intrinsics.tiles import Kind, tile_operation
from ...ir.nodes import CASTS, Instruction, Value
from ...kernel.nodes import If, Kernel, Loop, Node, Region, instructions, is_pure
from ...thread import Thread
from ...tiles.plan import Plan
from .arithmetic import elementwise, exact_functions
from .halves import narrow_values
from .helpers import HELPERS
from .memory import Memory
from .moves import Moves, precision_of
from .shapes import Shapes
from .syntax import (
    Expression,
    NoTileForm,
    Shape,
    binary,
    cast,
    constant,
    literal,
    spread,
    unary,
    where,
)

_RESERVED = re.compile(r"(adjoint|size|first|programs|combine|iterations|GATHERS)_\d+")
_WORDS = "triton tl libdevice float range scratch scratch_bytes used program".split()
_LONGEST, _LONGEST_REPEATED = 48, 28
"""In characters: a value that is written into its one use, and a cheap one into each use."""
_PROGRAM_ID, _PROGRAMS = 3, 9
"""The operands of `THREAD_ID` for their x axes."""


class Names:
    def __init__(self) -> None:
        self._taken = {*keyword.kwlist, *_WORDS, *HELPERS, *TileNumbers._fields}

    def new(self, label: str) -> str:
        plain = re.sub(r"\W+", "_", label, flags=re.ASCII).strip("_")
        plain = plain if plain.isidentifier() and not _RESERVED.fullmatch(plain) else f"v{plain}"
        choices = itertools.chain([plain], (f"{plain}{number}" for number in itertools.count(1)))
        name = next(x for x in choices if x not in self._taken)
        self._taken.add(name)
        return name


class Body:
    def __init__(
        self,
        thread: Thread,
        kernel: Kernel,
        names: Names,
        parameters: Mapping[int, str],
        combiner: Callable[[int, int], str],
        numbers: Mapping[int, str],
    ) -> None:
        """The kernel is printed into `lines`. `parameters` has their names, by slot. `numbers` has
        those of a gathering kernel's, by their operands of `THREAD_ID`."""
        instance, program = thread.instance, thread.instance.source.triton
        assert program
        self._thread, self._labels, self._names = thread, kernel.labels, names
        self._plan = Plan(kernel, program.may_overlap)
        self.sizes = self._plan.sizes
        self._shapes, self._exact = Shapes(kernel, self.sizes), exact_functions(program)
        self._moves = Moves(self._shapes, precision_of(program), combiner)
        self.memory = Memory(thread, kernel, self.sizes, parameters, self._write, self._named)
        kinds = {
            n: DTYPES[instance.arg_at(slot).dtype].llvm for n, slot in self.memory.slots.items()
        }
        halves = {name: kind for name, kind in kinds.items() if kind in WIDER}
        self._narrow = narrow_values(kernel, self.memory.objects, halves)
        self._numbers, has_tapes = numbers, any(x.callee == "malloc" for x in kernel)
        self.has_waves = has_tapes and not (thread.is_for_people or numbers)
        self._values = dict.fromkeys(kernel.parameter_names, constant(0, "i64"))
        self._homes: dict[Node, int] = {}
        """The Python block that each node is in. A branch on a tile is a mask, and has none."""
        self._note_homes(kernel.body, id(kernel))
        self._others: dict[str, Value] = {}
        """What a masked load is to give where its mask is false."""
        self._mask: Expression | None = None
        self._tapes_are_settled = True
        """Another thread may read a tape's element than the one that wrote it, after a barrier."""
        self.lines, self._depth = list[str](), 1
        self._region(kernel.body)

    def _note_homes(self, region: Region, home: int) -> None:
        for node in region:
            self._homes[node] = home
            if isinstance(node, Instruction):
                continue
            is_mask = isinstance(node, If) and self.sizes[node.condition] > 1
            for inner in node.regions:
                self._note_homes(inner, home if is_mask else id(inner))
            last = home if is_mask else id(node.regions[-1])
            self._homes |= dict.fromkeys([*getattr(node, "carried", ()), *node.results], last)

    def _write(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self._write(head)
        self._depth, length = self._depth + 1, len(self.lines)
        yield
        if len(self.lines) == length:
            self._write("pass")
        self._depth -= 1

    def _variable(self, label: str, kind: str, shape: Shape = ()) -> Expression:
        return Expression(self._names.new(label), kind, shape)

    def _named(self, x: Expression, label: str) -> Expression:
        if x.number is not None or (x.text.isidentifier() and x.text != "used"):
            return x
        self._write(f"{(variable := self._variable(label, x.type, x.shape))} = {x}")
        return variable

    def _label(self, x: Instruction) -> str:
        usual = {"ptr": "at", "i1": "test", "i32": "i", "i64": "i"}.get(x.type, "v")
        return self._labels.get(x.name, usual)

    def _kind(self, x: Instruction) -> str:
        return self._narrow.get(x.name, "i64" if x.type == "ptr" else x.type)

    def _raw(self, x: Value) -> Expression:
        """Under its own type, which may be narrower than the kernel IR's."""
        return self._values[x.name] if x.name in self._values else literal(x)

    def _value(self, x: Value) -> Expression:
        return cast(self._raw(x), "i64" if x.type == "ptr" else x.type)

    def _define(self, x: Instruction, value: Expression) -> None:
        users, operation = self._plan.users[x.name], tile_operation(x)
        label = self._labels.get(x.name)
        is_cheap = x.opcode in (*CASTS, "getelementptr") or (
            operation and operation.kind is Kind.REPEAT
        )
        is_used_once = len(users) == 1 and self._homes.get(users[0]) == self._homes[x]
        is_used_once &= not label or all(
            self._labels.get(getattr(y, "name", ""), label) == label for y in users
        )
        most = _LONGEST if is_used_once else _LONGEST_REPEATED * bool(is_cheap)
        self._values[x.name] = (
            value if len(value.text) <= most else self._named(value, self._label(x))
        )

    def _region(self, region: Region) -> None:
        for node in region:
            if isinstance(node, Loop):
                self._loop(node)
            elif isinstance(node, If):
                (self._masked if self.sizes[node.condition] > 1 else self._branch)(node)
            elif node.address:
                self._access(node)
            elif is_pure(node):
                self._define(node, self._computed(node))
            else:
                self._effect(node)

    def _computed(self, x: Instruction) -> Expression:
        if operation := tile_operation(x):
            return self._moves(x, operation, [*map(self._raw, operation.operands)])
        if x.callee == THREAD_ID:
            return self._register(int(x.operands[0].name))
        if x.opcode == "select" and x.name in self._narrow:
            condition, *values = map(self._raw, x.operands)
            return where(condition, *(cast(y, self._kind(x)) for y in values))
        if x.opcode == "icmp" and x.operands[0].type == "ptr":
            raise NoTileForm("it compares pointers")
        given = [*map(self._value, x.operands)]
        return (
            self.memory.offset(x, given)
            if x.opcode == "getelementptr"
            else elementwise(x, given, self._exact)
        )

    def _register(self, which: int) -> Expression:
        if which in self._numbers:
            return Expression(self._numbers[which], "i32", is_parameter=True)
        if which >= _PROGRAMS:
            axis = which - _PROGRAMS
            text = f"programs_{axis}" if self.has_waves else f"tl.num_programs({axis})"
            return Expression(text, "i32", is_parameter=self.has_waves)
        own = Expression(f"tl.program_id({(axis := which - _PROGRAM_ID)})", "i32")
        return binary(Expression(f"first_{axis}", "i32"), "+", own) if self.has_waves else own

    def _effect(self, x: Instruction) -> None:
        if x.callee == BARRIER:
            self._barrier()
        elif x.callee == "malloc":
            label = self._labels.get(x.name, "tape")
            self._values[x.name] = self.memory.allocate(x, self._value(x.operands[0]), label)
        elif x.intrinsic == "memcpy" and self.memory.is_on_tape(x.operands[0].name):
            to, source, size = map(self._value, x.operands[:3])
            size = binary(size, "*", constant(self.sizes.held(x.operands[0].name), "i64"))
            self._write(f"copy_tape(scratch + {to.within()}, scratch + {source.within()}, {size})")
            self._tapes_are_settled = False
        elif x.callee == ALARM:
            text = self._thread.assertions[int(x.operands[0].name) - Alarm.ASSERTION]
            holds = unary("~", self._mask or constant(True, "i1"))
            self._write(f"tl.device_assert({holds}, {text!r})")
        else:
            raise NoTileForm(f"it has the instruction '{x.callee or x.opcode}'")

    def _barrier(self) -> None:
        if not (self.lines and self.lines[-1] == "    " * self._depth + "tl.debug_barrier()"):
            self._write("tl.debug_barrier()")
        self._tapes_are_settled = True

    def _access(self, x: Instruction) -> None:
        assert x.address
        if not self.memory.is_on_tape(x.address):
            # A gathering kernel's accesses commute, as it only reads the cotangents.
            if self._plan.needs_barrier(x) and not self._numbers:
                self._barrier()
        elif x.stored:
            self._tapes_are_settled = False
        elif not self._tapes_are_settled:
            self._barrier()
        shape, other = self._shapes.of(x, self.sizes.of(x)), self._others.get(x.name)
        given = [*map(self._value, x.operands)]
        found = self.memory.access(
            x, given, shape, self._mask, self._kind(x), other and literal(other)
        )
        if x.name and self._plan.users[x.name]:
            self._values[x.name] = self._named(found, self._label(x))
        else:
            self._write(found.text)

    def _masked(self, branch: If) -> None:
        outer, given = self._mask, self._value(Value("i1", branch.condition))
        condition = (
            given
            if len(branch.then) < 2 and not branch.results and not outer
            else self._named(given, "mask")
        )
        loads = {x.name for x in branch.then if isinstance(x, Instruction) and x.opcode == "load"}
        own = {
            x.name: x.operands
            for x in branch.results
            if x.operands[0].name in loads and x.operands[1].name[0] != "%"
            if len(self._plan.users[x.operands[0].name]) == 1
        }
        self._others |= {load.name: other for load, other in own.values()}
        self._labels |= {
            own[name][0].name: self._labels[name] for name in own.keys() & self._labels
        }
        for arm, test in zip(branch.regions, (condition, unary("~", condition)), strict=True):
            self._mask = binary(outer, "&", test) if outer else test
            self._region(arm)
        self._mask = outer
        for x in branch.results:
            one, other = (cast(self._raw(v), self._kind(x)) for v in x.operands)
            self._define(x, one if x.name in own else where(condition, one, other))

    def _declare(self, phis: Iterable[Instruction]) -> list[Expression]:
        return [
            self._variable(
                self._label(x), self._kind(x), self._shapes.of(x.name, self.sizes[x.name])
            )
            for x in phis
        ]

    def _assign(self, variables: Sequence[Expression], values: Iterable[Expression]) -> None:
        """All at once. Triton wants a variable to keep its type and its shape."""
        fitted = (spread(cast(y, x.type), x.shape) for x, y in zip(variables, values, strict=True))
        pairs = [
            (x.text, y.text) for x, y in zip(variables, fitted, strict=True) if x.text != y.text
        ]
        while pairs:
            read = {w for name, text in pairs for w in re.findall(r"\w+", text) if w != name}
            due = [x for x in pairs if x[0] not in read][:1] or pairs
            self._write(" = ".join(map(", ".join, zip(*due, strict=True))))
            pairs = [x for x in pairs if x not in due]

    def _branch(self, branch: If) -> None:
        variables, before, after = self._declare(branch.results), self._tapes_are_settled, []
        heads = f"if {self._value(Value('i1', branch.condition))}:", "else:"
        for side, arm in enumerate(branch.regions):
            self._tapes_are_settled = before
            if arm or variables or not side:
                with self._block(heads[side]):
                    self._region(arm)
                    self._assign(variables, (self._raw(x.operands[side]) for x in branch.results))
            after.append(self._tapes_are_settled)
        self._tapes_are_settled = all(after)
        self._values |= zip((x.name for x in branch.results), variables, strict=True)

    def _loop(self, loop: Loop) -> None:
        on_tapes = [x for x in instructions(loop.body) if self.memory.is_on_tape(x.address or "")]
        if any(x.stored for x in on_tapes):
            self._tapes_are_settled = False
        elif on_tapes and not self._tapes_are_settled:
            self._barrier()
        carried = self._declare(loop.carried)
        self._assign(carried, (self._raw(x.operands[0]) for x in loop.carried))
        self._values |= zip((x.name for x in loop.carried), carried, strict=True)
        later = {x.operands[1].name: y for x, y in zip(loop.carried, carried, strict=True)}
        shared = {
            x: y
            for x in loop.results
            if (y := later.get(x.operands[0].name))
            and y.shape == self._shapes.of(x.name, self.sizes[x.name])
        }
        apart = [x for x in loop.results if x not in shared]
        results = self._declare(apart)
        self._assign(results, (constant(0, x.type) for x in results))
        with self._iterations(loop) as (counters, ends):
            self._region(loop.body)
            values = [self._raw(x.operands[-1]) for x in (*loop.carried, *apart)]
            self._assign([*carried, *results, *counters], [*values, *ends()])
        self._values |= {x.name: y for x, y in (*shared.items(), *zip(apart, results, strict=True))}

    @contextmanager
    def _iterations(
        self, loop: Loop
    ) -> Iterator[tuple[list[Expression], Callable[[], list[Expression]]]]:
        """Gives the variables that control the loop, and a function for their next values."""
        count = self._named(self._value(Value("i64", loop.count or "0")), "count")
        last, index = binary(count, "-", constant(1, "i64")), self._variable("step", "i64")
        self._values[loop.index] = index
        if not loop.again:
            with self._block(f"for {(counter := self._names.new('k'))} in range({count}):"):
                counted = Expression(f"tl.cast({counter}, tl.int64)", "i64")
                if self._plan.users[loop.index]:
                    self._assign(
                        [index], [binary(last, "-", counted) if loop.is_reversed else counted]
                    )
                yield [], list
            return
        again = self._variable("again", "i1")
        self._assign(
            [index, again], [last if loop.is_reversed else constant(0, "i64"), constant(True, "i1")]
        )
        later = binary(index, "-" if loop.is_reversed else "+", constant(1, "i64"))
        with self._block(f"while {again}:"):
            yield [index, again], lambda: [later, self._value(Value("i1", loop.again))]
