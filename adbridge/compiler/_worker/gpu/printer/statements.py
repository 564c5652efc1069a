"""A kernel's body as statements, and the helpers that those need."""

from __future__ import annotations

import re
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import count

from ...._abi.jobs import WARP
from ...analysis.objects import Objects, is_block_move
from ...intrinsics import table
from ...intrinsics.guards import WITHIN
from ...intrinsics.table import INTRINSICS
from ...intrinsics.threads import (
    BARRIER,
    FOR_THE_GRID,
    JOIN,
    REDUCTIONS,
    SHUFFLES,
    THREAD_ID,
    VOTES,
)
from ...ir import parser
from ...ir.cfg import closure
from ...ir.nodes import Instruction, Value
from ...ir.syntax import plain_name, sequence_parts
from ...ir.types import element_of, integer_of, is_scalar, is_vector
from ...kernel.nodes import If, Kernel, Loop, Region
from ...thread import Thread
from ...toolchain import cpp
from . import constants, memory
from .constants import Types
from .expressions import computed
from .syntax import INTEGERS, Expression, binary, call, cast, exact, negation, number
from .variables import Variables

_INDICES = "threadIdx", "blockIdx", "blockDim", "gridDim"
_DEFINED = re.compile(r"(?:struct|#define) (\w+)|__device__ [^(]*?(\w+)\(")


@cache
def _helpers() -> dict[str, str]:
    """Each paragraph of the header, by the name that it defines."""
    paragraphs = (cpp.INCLUDE / "printed.h").read_text(encoding="utf-8").strip().split("\n\n")[1:]
    return {found[1] or found[2]: text for text in paragraphs if (found := _DEFINED.search(text))}


@cache
def _reserved() -> frozenset[str]:
    """What the printed code may mention beside its variables."""
    functions = [*INTRINSICS, "fmax", "fmin"]
    words = "min max memcpy memset printf size_t barriers storage scratch slots shared_memory"
    words += " scratch_bytes shared_bytes is_first_launch cooperative_groups"
    return frozenset([*_helpers(), *functions, *(f"{f}f" for f in functions), *words.split()])


def helpers_for(code: str) -> list[str]:
    def mentioned(text: str) -> set[str]:
        return _helpers().keys() & cpp.identifiers(re.sub(r"//.*|\.\w+", "", text))

    needed = closure(mentioned(code), lambda name: mentioned(_helpers()[name]))
    return [text for name, text in _helpers().items() if name in needed]


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


class Printer:
    """Declare each parameter with `parameter` or `array`, and then ask for the `body`."""

    barrier = "__syncthreads()"

    def __init__(self, thread: Thread, kernel: Kernel) -> None:
        self.thread, self.kernel, self.types = thread, kernel, Types(thread.module)
        self.objects = Objects(kernel)
        self.values: dict[str, Expression] = {}
        self._scalars: set[str] = set()
        self._taken: ChainMap[str, None] = ChainMap(dict.fromkeys(_reserved()))
        """The names in each scope that is open."""
        self._numbers = count(1)
        self._accessed: dict[str, set[str]] = defaultdict(set)
        for x in kernel:
            for name in self.objects(x.address) if x.address else ():
                self._accessed[name].add(x.type)
        callees = {x.callee for x in kernel}
        self._barriers = ["Barriers", "JoiningBarriers"][JOIN in callees] * (VOTES in callees)

    def name(self, label: str) -> str:
        """A new one, which is as like the label as may be."""
        label = re.sub(r"\W+", "_", label, flags=re.ASCII).rstrip("_") or f"t{next(self._numbers)}"
        label = "_" * label[0].isdigit() + label
        joint = "_" * label[-1].isdigit()
        names = (f"{label}{joint}{n}" if n > 1 else label for n in count(1))
        self._taken[name := next(x for x in names if x not in self._taken)] = None
        return name

    def parameter(self, value: str, label: str, kind: str) -> str:
        """Gives its declaration. One that is no pointer is a C scalar."""
        self.values[value] = Expression(name := self.name(label), kind)
        self._scalars.update([value] * (not kind.endswith("*")))
        return f"{kind} {name}"

    def element_type(self, *arrays: str) -> str:
        """The one type that the kernel accesses them as, or else bytes."""
        kind, *others = {kind for name in arrays for kind in self._accessed[name]} or {""}
        is_plain = not others and is_scalar(kind) and self.types.size(kind) <= 8
        return self.types(kind) if is_plain else "char"

    def array(self, value: str, label: str, kind: str, size: int) -> str:
        """Gives the declaration of one of `size` bytes."""
        self.values[value] = Expression(name := self.name(label), f"{kind}*")
        length = max(-(-size // memory.element_bytes(kind)), 1)
        wide = (x for x in self.kernel if value in self.objects.touched(x))
        is_aligned = all(
            x.address and (x.alignment or 1) <= memory.element_bytes(kind) for x in wide
        )
        return f"{'__align__(16) ' * (kind == 'char' or not is_aligned)}{kind} {name}[{length}];"

    def body(self) -> list[str]:
        self._variables = Variables(self.kernel, self._scalars)
        lines = [f"{self._barriers} barriers;"] * bool(self._barriers)
        for x in (x for x in self.kernel if x.opcode == "alloca"):
            size = self.types.size(x.type) * x.array_size
            label = self.kernel.labels.get(x.name, "")
            lines.append(self.array(x.name, label, self.element_type(x.name), size))
        return [*lines, *self._region(self.kernel.body)]

    def operand(self, x: Value) -> Expression:
        if x.name in self.values:
            found = self.values[x.name]
            return (
                Expression(f"&{found}", f"{found.type}*", 1) if x.name in self._scalars else found
            )
        if inlined := self._variables.inlined.get(x.name):
            return self.expression(inlined)
        if x.name[0] == "@":
            variable, name = (
                self.thread.module.globals[x.name],
                cpp.variable_name(plain_name(x.name)),
            )
            self._taken.maps[-1][name := self.name(f"table_{name}")] = None
            self.values[x.name] = self.types.table(name, Value(variable.type, variable.initialiser))
            return self.values[x.name]
        if not is_scalar(x.type):
            return self._aggregate(x.type, map(self.operand, self.types.items(x)))
        if x.name.endswith(")"):  # a constant expression
            head, _, rest = x.name.partition("(")
            return self.expression(parser.instruction(f"%c = {head}{rest[:-1]}"))
        return constants.scalar(x)

    def _aggregate(self, kind: str, items: Iterable[Expression]) -> Expression:
        pairs = zip(items, map(self.types, self.types.fields(kind)), strict=True)
        listed = ", ".join(cast(item, field).text for item, field in pairs)
        return Expression(f"{self.types(kind)}{{{listed}}}", self.types(kind))

    def _items(self, x: Value) -> list[Expression]:
        if x.name[0] != "%":
            return [*map(self.operand, self.types.items(x))]
        return self._parts(self.operand(x), x.type)

    def _parts(self, whole: Expression, kind: str) -> list[Expression]:
        form = "{}.at[{}]" if sequence_parts(kind) else "{}.at{}"
        fields = enumerate(map(self.types, self.types.fields(kind)))
        return [Expression(form.format(whole.within(0), i), field) for i, field in fields]

    def _inserted(
        self, whole: Expression, kind: str, path: Sequence[str], new: Expression
    ) -> Expression:
        if not path:
            return new
        items, at = self._parts(whole, kind), int(path[0])
        items[at] = self._inserted(items[at], self.types.fields(kind)[at], path[1:], new)
        return self._aggregate(kind, items)

    def expression(self, x: Instruction) -> Expression:
        x = self.thread.opaque.revealed(x)
        if x.opcode == "load" and x.address in self._scalars:
            found, kind = self.values[x.address], self.types(x.type)
            if memory.element_bytes(found.type) == self.types.size(x.type):
                is_alike = found.type == kind or {found.type, kind} <= INTEGERS.keys()
                return found if is_alike else call(f"reinterpret<{kind}>", kind, found)
        given = [*map(self.operand, x.operands)]
        if x.address:
            return self.access(x, given)
        if x.opcode == "getelementptr":
            return memory.address(x, given, self.types)
        if x.opcode == "extractvalue":
            (found,), kind = given, x.operands[0].type
            for at in map(int, x.options):
                found, kind = self._parts(found, kind)[at], self.types.fields(kind)[at]
            return found
        if x.opcode == "insertvalue":
            return self._inserted(given[0], x.type, x.options, given[1])
        if not x.name or table.is_thread_intrinsic(x.callee) or x.callee in table.PRINTING:
            return self.call(x, given)
        if x.opcode != "bitcast" and any(is_vector(v.type) for v in x.operands):
            return self._of_vectors(x, given)
        return computed(x, given, self.types)

    def _of_vectors(self, x: Instruction, given: Sequence[Expression]) -> Expression:
        kind, last = self.types(element_of(x.type) or x.type), x.operands[-1]
        if x.opcode == "extractelement":
            return Expression(f"{given[0].within(0)}.at[{given[1]}]", kind)
        if x.opcode == "insertelement":
            return call(
                "with_element", self.types(x.type), given[0], cast(given[1], kind), given[2]
            )
        if x.opcode == "shufflevector":
            items = self._items(x.operands[0]) + self._items(x.operands[1])
            places = (integer_of(v.name) or 0 for v in self.types.items(last))
            return self._aggregate(x.type, (items[at] for at in places))
        if not is_vector(x.type):
            raise constants.unprintable(x)
        lanes = len(self.types.fields(x.type))
        operands = tuple(Value(element_of(v.type) or v.type, v.name) for v in x.operands)
        pairs = zip(x.operands, given, strict=True)
        columns = [self._items(v) if is_vector(v.type) else [e] * lanes for v, e in pairs]
        scalar = x.but(type=element_of(x.type), operands=operands)
        rows = zip(*columns, strict=True)
        return self._aggregate(x.type, (computed(scalar, row, self.types) for row in rows))

    def access(self, x: Instruction, given: Sequence[Expression]) -> Expression:
        if x.opcode == "store":
            return Expression(memory.store(x, given[0], given[1], self.types), "void")
        if x.opcode == "load":
            return memory.load(x, given[0], self.types)
        return memory.atomic(x, given, self.types)

    def _waiting(self, vote: Expression) -> str:
        """Where votes are counted, a thread that has returned learns from them whose barrier it
        is at."""
        own = f"barriers.wait({vote})" if self._barriers else self.barrier
        votes = "barriers.votes" if self._barriers else vote.text
        is_open = self.thread.is_cooperative and votes not in ("0", "1")
        return self.grid_barrier(own, votes) if is_open else own

    def grid_barrier(self, own: str, votes: str) -> str:
        """The block's `own` barrier, and then the grid's if the `votes` ask for it."""
        if votes == str(FOR_THE_GRID):
            return "cooperative_groups::this_grid().sync()"
        return f"{own}, wait_for_grid({votes})"

    def call(self, x: Instruction, given: Sequence[Expression]) -> Expression:
        """Of what has an effect, or depends on the thread."""
        kind = self.types(x.type) if x.name else "void"
        if x.callee == THREAD_ID:
            if (which := integer_of(x.operands[0].name)) is None:
                return call("thread_id", "unsigned", given[0], *_INDICES)
            return Expression(f"{_INDICES[which // 3]}.{'xyz'[which % 3]}", "unsigned")
        if x.callee == BARRIER:
            return Expression(self._waiting(given[0]), kind)
        if is_block_move(x):
            name = (
                "move_bytes" if x.intrinsic == "memmove" else (x.intrinsic or "").partition(".")[0]
            )
            return call(name, kind, memory.writable(given[0]), *given[1:3])
        typed = [
            e if v.type == "ptr" else cast(e, self.types(v.type))
            for v, e in zip(x.operands, given, strict=True)
        ]
        if x.callee == "printf":
            return call(x.callee, kind, *typed)
        if x.callee in (*SHUFFLES.values(), *WITHIN.values()):  # this operand has no fixed type
            given = [given[0], typed[1], *given[2:]]
        if x.opcode == "fence":
            return call("__threadfence", kind)
        if not (found := INTRINSICS.get(x.callee)) or not found.cuda:
            raise constants.unprintable(x)
        text = str(found.cuda).format(*given)
        if x.callee in REDUCTIONS and int(x.operands[1].name) > WARP:
            text = "block" + text.removeprefix("warp")
        return Expression(text, kind)

    def _type_of(self, kind: str, members: Iterable[str]) -> str:
        """A pointer has its arrays' own type, if they have one."""
        if kind != "ptr":
            return self.types(kind)
        arrays = {array for member in members for array in self.objects(member)}
        known = {self.values[a].type for a in arrays if a in self.values and a not in self._scalars}
        kinds = {k.removeprefix("const ") for k in known}
        kinds |= {f"{self.element_type(a)}*" for a in arrays if a not in self.values}
        if len(kinds) != 1:
            return "char*"
        is_constant = kinds.isdisjoint(known) and arrays <= self.values.keys()
        return "const " * (is_constant and min(kinds) != "char**") + min(kinds)

    def _assigned(self, x: Instruction, value: Expression | None) -> list[str]:
        """It declares the variable, unless another value in it has done so."""
        if found := self.values.get(x.name):
            is_needed = value and value.text != found.text
            return [f"{memory.assignment(found, value)};"] if value and is_needed else []
        members = self._variables.groups.get(x.name, [x.name])
        label = next(filter(None, map(self.kernel.labels.get, members)), "")
        kind = self._type_of(x.result_type, members)
        self.values |= dict.fromkeys(members, Expression(name := self.name(label), kind))
        return [f"{kind} {name} = {memory.fitted(value, kind)};" if value else f"{kind} {name};"]

    def _region(self, region: Region) -> Iterator[str]:
        for node in region:
            if isinstance(node, If):
                yield from self._branch(node)
            elif isinstance(node, Loop):
                yield from self._loop(node)
            elif node.opcode != "alloca" and node.name not in self._variables.inlined:
                found = self.expression(node)
                is_used = node.name and self._variables.uses[node.name]
                yield from self._assigned(node, found) if is_used else [f"{found};"]

    def _scope(self, *parts: Iterable[str]) -> list[str]:
        self._taken = self._taken.new_child()
        lines = [line for part in parts for line in part]
        self._taken = self._taken.parents
        return lines

    def _variables_in(self, name: str) -> set[str]:
        return {self.values[n].text for n in self._variables.leaves([name]) if n in self.values}

    def _copies(self, phis: Iterable[Instruction], side: int) -> Iterator[str]:
        """All at once: none overwrites a variable that a later one reads."""
        due = {self.values[x.name].text: (x, self.operand(x.operands[side])) for x in phis}
        due = {target: pair for target, pair in due.items() if pair[1].text != target}
        reads = {t: self._variables_in(x.operands[side].name) - {t} for t, (x, _) in due.items()}
        while due:
            if target := next((t for t in due if not any(t in reads[u] for u in due)), None):
                yield from self._assigned(*due.pop(target))
                continue
            x, value = due[target := next(t for t in due if reads[t] & due.keys())]
            copy = Expression(self.name(""), self.values[x.name].type)
            yield f"{copy.type} {copy} = {memory.fitted(value, copy.type)};"
            due[target], reads[target] = (x, copy), set()

    def _branch(self, branch: If) -> Iterator[str]:
        condition = self.operand(Value("i1", branch.condition))
        sides = [1, 0] if branch.otherwise and not branch.then else [0, 1]
        copied = [branch.results, [*branch.results]]
        for x in branch.results:
            own = self._variables.groups.get(x.name, [x.name])
            is_alone = all(y is x or y.name not in own for y in branch.results)
            is_default = x.name not in self.values and is_alone and not branch.regions[sides[1]]
            yield from self._assigned(x, self.operand(x.operands[sides[1]]) if is_default else None)
            copied[1][:] = [y for y in copied[1] if y is not x or not is_default]
        first, second = (
            self._scope(self._region(branch.regions[side]), self._copies(phis, side))
            for side, phis in zip(sides, copied, strict=True)
        )
        head = f"if ({negation(condition) if sides[0] else condition})"
        if (
            len(first) == 1
            and not second
            and len(head + first[0]) < 90
            and not first[0].startswith("if")
        ):
            yield f"{head} {first[0]}"
            return
        yield from (f"{head} {{", *indented(first))
        yield from ("} else {", *indented(second)) if second else ()
        yield "}"

    def pragmas(self, loop: Loop) -> list[str]:
        return []

    def _loop(self, loop: Loop) -> Iterator[str]:
        known = [x for x in loop.carried if x.name in self.values]
        for x in loop.carried:
            yield from (
                () if x.name in self.values else self._assigned(x, self.operand(x.operands[0]))
            )
        yield from self._copies(known, 0)
        for x in loop.results:
            yield from self._assigned(x, None)
        self._taken = self._taken.new_child()
        index = self.values[loop.index] = Expression(self.name("k"), "long long")
        outer = {name for scope in self._taken.maps[1:] for name in scope}
        body = [*self._region(loop.body)]
        test = self.operand(Value("i1", loop.again or "true"))
        phis, read = loop.carried + loop.results, self._variables_in(loop.again)
        changed = (x for x in phis if self.values[x.name] != self.operand(x.operands[-1]))
        if read & {self.values[x.name].text for x in changed}:
            body.append(f"bool {(name := self.name('more'))} = {test};")
            test, read = Expression(name, "bool"), {name}
        body += self._copies(phis, -1)
        self._taken = self._taken.parents
        yield from self.pragmas(loop)
        if loop.again and read <= outer and not self._variables.uses[loop.index]:
            yield from ("do {", *indented(body), f"}} while ({test});")
            return
        body += [f"if ({negation(test)}) break;" if test.text != "false" else "break;"] * bool(
            loop.again
        )
        head = f"{index} = 0;; ++{index}"
        if loop.is_reversed or not loop.again:
            total = exact(self.operand(Value("i64", loop.count)), 64, True)
            head = f"{index} = 0; {binary(index, '<', total)}; ++{index}"
            if loop.is_reversed:
                last = integer_of(loop.count)
                start = number(last - 1) if last else binary(total, "-", number(1))
                head = f"{index} = {start}; {index} >= 0; --{index}"
        yield from (f"for (long long {head}) {{", *indented(body), "}")


def unit(printer: Printer, code: Sequence[str]) -> str:
    """The code, after all that it needs."""
    own = [*printer.types.definitions, "\n".join(code)]
    includes = ["#include <cooperative_groups.h>"] * printer.thread.is_cooperative
    return "\n\n".join([*includes, *helpers_for("\n".join(own)), *own]) + "\n"
