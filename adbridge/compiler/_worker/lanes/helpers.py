"""The IR functions that wide code calls.

Every access takes `(array, offsets, values, mask, touched)` and gives what memory held. Consecutive
offsets take one vector instruction. Others go lane by lane, in the threads' order, so lanes that
collide lose nothing.
"""

from __future__ import annotations

import enum
import itertools
import re
from collections.abc import Collection, Sequence

from ..ir import size_of
from .listing import Operand

PAGE_BITS, PAGE_MARKS = 12, 1 << 14
"""A sum marks its page in the table `touched`, modulo the table's size. runtime.h reads it."""
_LIKELY = '!prof !{!"branch_weights", i32 100, i32 1}'
_SUFFIX = {"half": "f16", "float": "f32", "double": "f64"}
_INSTRUCTIONS = re.compile(
    r"llvm\.(fabs|sqrt|floor|ceil|trunc|round|roundeven|rint|nearbyint|copysign|fma|fmuladd|abs"
    r"|(?:min|max)(?:num|imum|imumnum)|[su](?:min|max)|is\.fpclass)\.\w+"
)


def is_instruction(callee: str) -> bool:
    """Whether processors have this function as a vector instruction."""
    return bool(_INSTRUCTIONS.fullmatch(callee))


class Write(enum.Enum):
    """How an array's atomic operations are done."""

    ATOMIC = enum.auto()
    """Other cores may be at the same element."""
    PLAIN = enum.auto()
    """Only one block comes to each element."""
    SUMMED = enum.auto()
    """Each core adds into its own copy. Where the array is null, nobody wants the sum."""


class Helpers:
    def __init__(self, width: int, vector_maths: Collection[str]) -> None:
        """`vector_maths` are the symbols of glibc's libmvec that this host has."""
        self.width, self._vector_maths = width, vector_maths
        self.definitions: dict[str, str] = {}
        self._numbers = itertools.count()
        self._masks, self._offsets, self._bits = self.wide("i1"), self.wide("i32"), f"i{width}"

    def fresh(self) -> str:
        return f"%v{next(self._numbers)}"

    def wide(self, kind: str) -> str:
        return f"<{self.width} x {kind}>"

    def ramp(self, step: int, start: int = 0, count: int = 0) -> str:
        return f"<{', '.join(f'i32 {start + i * step}' for i in range(count or self.width))}>"

    def _intrinsic(self, name: str, kind: str) -> str:
        """LLVM's parser declares an intrinsic at its first call."""
        return f"@llvm.{name}.v{self.width}{_SUFFIX.get(kind, kind)}"

    def some(self, mask: str) -> str:
        return f"call i1 {self._intrinsic('vector.reduce.or', 'i1')}({self._masks} {mask})"

    def _define(self, name: str, result: str, parameters: str, inline: bool, body: str) -> str:
        attribute = "alwaysinline" if inline else "noinline"
        head = f"define internal {result} @{name}({parameters}) nounwind {attribute}"
        self.definitions[name] = f"{head} {{\nstart:\n{body}\n}}\n"
        return name

    def _each_lane(self, inputs: Sequence[Operand], kind: str, operation: str) -> str:
        """Runs `operation` for the lanes in %mask, of which there is one at least. It finds each
        input's element under that name and `.one`, and defines %result."""
        bits, lines = self._bits, []
        for x in inputs:
            element = x.type.partition(" x ")[2][:-1]
            lines += [
                f"{x.value}.at = getelementptr {element}, ptr {x.value}.all, i32 %lane",
                f"{x.value}.one = load {element}, ptr {x.value}.at",
            ]
        return "\n".join(
            [
                f"%results = alloca {self.wide(kind)}",
                *(f"{x.value}.all = alloca {x.type}\nstore {x}, ptr {x.value}.all" for x in inputs),
                f"""%lanes = bitcast {self._masks} %mask to {bits}
                br label %each
                each:
                %due = phi {bits} [ %lanes, %start ], [ %left, %each ]
                %lowest = call {bits} @llvm.cttz.{bits}({bits} %due, i1 true)
                %lane = {"bitcast" if bits == "i32" else "zext"} {bits} %lowest to i32""",
                *lines,
                operation,
                f"""%result.at = getelementptr {kind}, ptr %results, i32 %lane
                store {kind} %result, ptr %result.at
                %below = sub {bits} %due, 1
                %left = and {bits} %due, %below
                %more = icmp ne {bits} %left, 0
                br i1 %more, label %each, label %done
                done:
                %found = load {self.wide(kind)}, ptr %results
                ret {self.wide(kind)} %found""",
            ]
        )

    def _passing_on(self, kind: str, offset: str) -> str:
        return f"ptr %array, {offset}, {self.wide(kind)} %new, {self._masks} %mask, ptr %touched"

    def _finish(self, name: str, kind: str, offset: str) -> str:
        values, result = self.wide(kind), self.fresh()
        call = f"call {values} @{name}({self._passing_on(kind, offset)})"
        return f"{result} = {call}\nret {values} {result}"

    def row(self, operation: str, kind: str, write: Write | None) -> str:
        """At consecutive elements. `operation` is "load", "store", or an atomic's."""
        name, values = f"lanes.row.{operation}.{kind}.{write and write.name}", self.wide(kind)
        parameters, summed = self._passing_on(kind, "i32 %first"), write is Write.SUMMED
        marks = _mark(0) + _mark(self.width * size_of(kind) - 1) if summed else ""

        def update(masked: bool) -> str:
            return f"""%at = getelementptr i8, ptr %array, i32 %first
                {self._update(operation, kind, values, masked)}{marks}
                ret {values} %result"""

        self._define(f"{name}.masked", values, parameters, False, update(masked=True))
        # Masked stores are slow on some processors, so whole vectors go without.
        body = f"""{_unless_null(values) if summed else ""}
            %whole = call i1 {self._intrinsic("vector.reduce.and", "i1")}({self._masks} %mask)
            br i1 %whole, label %plain, label %masked, {_LIKELY}
            plain:
            {update(masked=False)}
            masked:
            {self._finish(f"{name}.masked", kind, "i32 %first")}"""
        return self._define(name, values, parameters, True, body)

    def access(self, operation: str, kind: str, write: Write | None) -> str:
        """At any offsets."""
        name, values = f"lanes.{operation}.{kind}.{write and write.name}", self.wide(kind)
        offsets, masks, bits = self._offsets, self._masks, self._bits
        parameters = self._passing_on(kind, f"{offsets} %given")
        apart = self._apart(operation, kind, write)
        if write is Write.ATOMIC:
            return self._define(name, values, parameters, False, apart)
        self._define(f"{name}.apart", values, parameters, True, apart)
        body = f"""{_unless_null(values) if write is Write.SUMMED else ""}
            %offsets = freeze {offsets} %given
            %starts = sub {offsets} %offsets, {self.ramp(size_of(kind))}
            %lanes = bitcast {masks} %mask to {bits}
            %lead = call {bits} @llvm.cttz.{bits}({bits} %lanes, i1 true)
            %first = extractelement {offsets} %starts, {bits} %lead
            %one = insertelement {offsets} poison, i32 %first, i32 0
            %all = shufflevector {offsets} %one, {offsets} poison, {offsets} zeroinitializer
            %same = icmp eq {offsets} %starts, %all
            %fine = select {masks} %mask, {masks} %same, {masks} splat (i1 true)
            %in_a_row = call i1 {self._intrinsic("vector.reduce.and", "i1")}({masks} %fine)
            br i1 %in_a_row, label %row, label %apart
            row:
            {self._finish(self.row(operation, kind, write), kind, "i32 %first")}
            apart:
            {self._finish(f"{name}.apart", kind, f"{offsets} %given")}"""
        return self._define(name, values, parameters, False, body)

    def _update(
        self, operation: str, kind: str, of: str, masked: bool = False, new: str = "%new"
    ) -> str:
        """Plain code for `operation` on the value of type `of` at %at. It defines %result."""
        under = f"ptr align 1 %at, {self._masks} %mask"
        load = f"%result = load {of}, ptr %at, align 1"
        store = f"store {of} %sum, ptr %at, align 1"
        if masked:
            reader = self._intrinsic("masked.load", kind)
            load = f"%result = call {of} {reader}.p0({under}, {of} poison)"
            store = f"call void {self._intrinsic('masked.store', kind)}.p0({of} %sum, {under})"
        if operation == "store":
            load = f"%result = freeze {of} poison"
        if operation in ("store", "xchg"):
            return f"{load}\n{store.replace('%sum', new)}"
        return (
            load
            if operation == "load"
            else f"{load}\n%sum = {operation} {of} %result, {new}\n{store}"
        )

    def _apart(self, operation: str, kind: str, write: Write | None) -> str:
        values, offsets, masks = self.wide(kind), self._offsets, self._masks
        if operation == "load":  # idle lanes read the first element, which spares branches
            pointers = self.wide("ptr")
            return f"""%safe = select {masks} %mask, {offsets} %given, {offsets} zeroinitializer
                %at = getelementptr i8, ptr %array, {offsets} %safe
                %found = call {values} {self._intrinsic("masked.gather", kind)}.v{self.width}p0(
                    {pointers} align 1 %at, {masks} splat (i1 true), {values} poison)
                ret {values} %found"""
        step = "%at = getelementptr i8, ptr %array, i32 %given.one\n"
        if write is Write.ATOMIC:
            step += f"%result = atomicrmw {operation} ptr %at, {kind} %new.one monotonic"
        else:
            step += self._update(operation, kind, kind, new="%new.one")
            step += _mark(0) if write is Write.SUMMED else ""
        return self._each_lane([Operand(offsets, "%given"), Operand(values, "%new")], kind, step)

    def total(self, operation: str, kind: str) -> str:
        """A sum at one offset, which all lanes share."""
        values, masks = self.wide(kind), self._masks
        body = f"""{_unless_null(values)}
            %terms = select {masks} %mask, {values} %new, {values} zeroinitializer
            %total = call reassoc {kind} {self._intrinsic("vector.reduce.fadd", kind)}(
                {kind} -0.0, {values} %terms)
            %at = getelementptr i8, ptr %array, i32 %offset
            {self._update(operation, kind, kind, new="%total")}{_mark(0)}
            ret {values} poison"""
        parameters = self._passing_on(kind, "i32 %offset")
        return self._define(f"lanes.total.{operation}.{kind}", values, parameters, True, body)

    def mathematics(self, callee: str, kind: str, given: Sequence[Operand], mask: str) -> str:
        """A call of a pure function. Its operands are vectors, or scalar constants."""
        values = self.wide(kind)
        if found := _INSTRUCTIONS.fullmatch(callee):
            options = found[1] in ("abs", "is.fpclass")  # their second operand stays a constant
            wide = [x if x.type[0] == "<" or options else self._splat(x) for x in given]
            name = self._intrinsic(found[1], callee.rpartition(".")[2])
            return f"call {values} {name}({', '.join(map(str, wide))})"
        plain = re.sub(r"llvm\.(\w+)\.f(32|64)", rf"\1{'f' * (kind == 'float')}", callee)
        symbol = f"_ZGVdN{32 // size_of(kind)}{'v' * len(given)}_{plain}"
        if symbol in self._vector_maths:
            given = [x if x.type[0] == "<" else self._splat(x) for x in given]
        inputs = [Operand(x.type, f"%x{i}") for i, x in enumerate(given) if x.type[0] == "<"]
        if symbol in self._vector_maths:
            body = self._by_libmvec(symbol, kind, inputs)
        else:
            each = [
                Operand(x.type.partition(" x ")[2][:-1], f"%x{i}.one") if x.type[0] == "<" else x
                for i, x in enumerate(given)
            ]
            step = f"call {kind} @{callee}({', '.join(map(str, each))})"
            step = f"frem {each[0]}, {each[1].value}" if callee == "frem" else step
            body = self._each_lane(inputs, kind, f"%result = {step}")
        parameters = ", ".join([*map(str, inputs), f"{self._masks} %mask"])
        name = self._define(f"lanes.{self.fresh()[1:]}", values, parameters, False, body)
        passed = [*(str(x) for x in given if x.type[0] == "<"), f"{self._masks} {mask}"]
        return f"call {values} @{name}({', '.join(passed)})"

    def _splat(self, x: Operand) -> Operand:
        return Operand(self.wide(x.type), f"splat ({x})")

    def _by_libmvec(self, symbol: str, kind: str, inputs: Sequence[Operand]) -> str:
        """It takes one AVX2 register at a time. Idle lanes get 1, as odd values are slow."""
        values, count = self.wide(kind), 32 // size_of(kind)
        part = f"<{count} x {kind}>"
        self.definitions[symbol] = f"declare {part} @{symbol}({', '.join([part] * len(inputs))})\n"
        lines = [f"%results = alloca {values}"]
        for x in inputs:
            lines.append(
                f"{x.value}.safe = select {self._masks} %mask, {x}, {values} splat ({kind} 1.0)"
            )
        for at in range(0, self.width, count):
            for x in inputs:
                lines.append(
                    f"{x.value}.{at} = shufflevector {values} {x.value}.safe, {values} poison, "
                    f"<{count} x i32> {self.ramp(1, at, count)}"
                )
            passed = ", ".join(f"{part} {x.value}.{at}" for x in inputs)
            lines += [
                f"%y{at} = call {part} @{symbol}({passed})",
                f"%to{at} = getelementptr {kind}, ptr %results, i32 {at}",
                f"store {part} %y{at}, ptr %to{at}",
            ]
        return "\n".join([*lines, f"%found = load {values}, ptr %results", f"ret {values} %found"])


def _unless_null(values: str) -> str:
    return f"""%unwanted = icmp eq ptr %array, null
        br i1 %unwanted, label %skip, label %wanted
        skip:
        ret {values} poison
        wanted:"""


def _mark(byte: int) -> str:
    return f"""
        %address{byte} = ptrtoint ptr %at to i64
        %byte{byte} = add i64 %address{byte}, {byte}
        %page{byte} = lshr i64 %byte{byte}, {PAGE_BITS}
        %mark{byte} = and i64 %page{byte}, {PAGE_MARKS - 1}
        %mark{byte}.at = getelementptr i8, ptr %touched, i64 %mark{byte}
        store i8 1, ptr %mark{byte}.at"""
