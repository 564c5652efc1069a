"""Loads, stores and atomics for all lanes.

Every access takes `(array, offsets, values, mask, touched)` and gives what memory held. Consecutive
offsets take one vector instruction. Others go lane by lane, in the threads' order, so lanes that
collide lose nothing.
"""

from __future__ import annotations

import enum

from ...ir.nodes import Value
from ...ir.types import size_of, suffix_of
from .helpers import Helpers

PAGE_BITS, PAGE_MARKS = 12, 1 << 14
"""A sum marks the page where it starts in the table `touched`, modulo the table's size. launcher.h
reads it."""
_REGISTER = 8
"""Lanes."""
_WIDEST_SPAN = 4
"""A load of every so many elements reads those between them too."""


class Write(enum.Enum):
    """How an array's atomic operations are done."""

    ATOMIC = enum.auto()
    """Other cores may be at the same element."""
    PLAIN = enum.auto()
    """Only one block comes to each element."""
    SUMMED = enum.auto()
    """Each core adds into its own copy. Where the array is null, nobody wants the sum."""
    SHARED_SUM = enum.auto()
    """As `PLAIN`, for a sum whose result is not used."""


SUMS = {"fadd", "fsub"}
UNUSED_SUMS = Write.SUMMED, Write.SHARED_SUM


class Memory:
    def __init__(self, ir: Helpers) -> None:
        self.ir = ir

    def _passing_on(self, kind: str, offset: str) -> str:
        return (
            f"ptr %array, {offset}, {self.ir.wide(kind)} %new, {self.ir.masks} %mask, ptr %touched"
        )

    def _finish(self, name: str, kind: str, offset: str) -> str:
        values, result = self.ir.wide(kind), self.ir.fresh()
        call = f"call {values} @{name}({self._passing_on(kind, offset)})"
        return f"{result} = {call}\nret {values} {result}"

    def row(self, operation: str, kind: str, write: Write | None, is_full: bool = False) -> str:
        """At consecutive elements. `operation` is "load", "store", or an atomic's."""
        name, values = f"lanes.row.{operation}.{kind}.{write and write.name}", self.ir.wide(kind)
        parameters, summed = self._passing_on(kind, "i32 %first"), write is Write.SUMMED
        start = f"{_unless_null(values) * summed}\n%at = getelementptr i8, ptr %array, i32 %first"
        start += _mark("%at") * summed
        is_cheap = self.ir.always_masks or (operation == "load" and size_of(kind) >= 4)
        if is_full or is_cheap:
            update = self._update(operation, kind, values, mask="" if is_full else "%mask")
            body = f"{start}\n{update}\nret {values} %result"
            return self.ir.define(f"{name}.{is_full}", values, parameters, True, body)
        self.ir.define(
            f"{name}.masked", values, parameters, False, self._in_pieces(operation, kind)
        )
        body = f"""{start}
            %whole = {self.ir.every("%mask")}
            br i1 %whole, label %plain, label %masked
            plain:
            {self._update(operation, kind, values)}
            ret {values} %result
            masked:
            {self._finish(f"{name}.masked", kind, "i32 %first")}"""
        return self.ir.define_long(name, values, parameters, body)

    def _in_pieces(self, operation: str, kind: str) -> str:
        """Masked stores are slow on some processors. So each register of a row goes with no mask if
        it is full, and otherwise lane by lane."""
        values, count = self.ir.wide(kind), min(self.ir.width, _REGISTER)
        piece, bits = f"<{count} x {kind}>", (1 << count) - 1

        def update(t: str, of: str, lane: str) -> str:
            return f"""%{t}.at = getelementptr {kind}, ptr %row, i32 {lane}
                %{t}.from = getelementptr {kind}, ptr %given, i32 {lane}
                %{t}.new = load {of}, ptr %{t}.from, align 1
                {self._update(operation, kind, of, new=f"%{t}.new", prefix=f"{t}.")}
                store {of} %{t}.result, ptr %{t}.from, align 1"""

        return f"""%given = alloca {values}
            store {values} %new, ptr %given
            %row = getelementptr i8, ptr %array, i32 %first
            {self.ir.word_of("%lanes", "%mask")}
            br label %next
            next:
            %due = phi i32 [ %lanes, %start ], [ %after, %piece ], [ %left, %one ]
            %is_done = icmp eq i32 %due, 0
            br i1 %is_done, label %done, label %more
            more:
            %lane = call i32 @llvm.cttz.i32(i32 %due, i1 true)
            %run = lshr i32 %due, %lane
            %own = and i32 %run, {bits}
            %is_full = icmp eq i32 %own, {bits}
            br i1 %is_full, label %piece, label %one
            piece:
            {update("piece", piece, "%lane")}
            %taken = shl i32 {bits}, %lane
            %after = xor i32 %due, %taken
            br label %next
            one:
            {update("one", kind, "%lane")}
            %below = sub i32 %due, 1
            %left = and i32 %due, %below
            br label %next
            done:
            %found = load {values}, ptr %given
            ret {values} %found"""

    def strided(self, stride: int, of: str, operation: str, kind: str, write: Write | None) -> str:
        """For all lanes, at offsets that would rise by `stride` in an array of the type `of`."""
        stride, ir = stride * size_of(kind) // size_of(of), self.ir
        values, (step, rest) = ir.wide(kind), divmod(stride, size_of(kind))
        if operation == "load" and not rest and abs(step) <= _WIDEST_SPAN:
            span, lowest = abs(step) * (ir.width - 1) + 1, min(step * (ir.width - 1), 0)
            whole = f"<{span} x {kind}>"
            body = f"""%own = getelementptr i8, ptr %array, i32 %first
                %at = getelementptr {kind}, ptr %own, i32 {lowest}
                %all = load {whole}, ptr %at, align 1
                %found = shufflevector {whole} %all, {whole} poison,
                    {ir.offsets} {ir.ramp(step, -lowest)}
                ret {values} %found"""
        else:
            body = f"""{_unless_null(values) * (write is Write.SUMMED)}
                {ir.splat("%firsts", "i32", "%first")}
                %given = add {ir.offsets} %firsts, {ir.ramp(stride)}
                {self._finish(self._apart(operation, kind, write), kind, f"{ir.offsets} %given")}"""
        name = f"lanes.strided.{stride % 2**32}.{operation}.{kind}.{write and write.name}"
        return ir.define_long(name, values, self._passing_on(kind, "i32 %first"), body)

    def access(self, operation: str, kind: str, write: Write | None) -> str:
        """At any offsets."""
        name, values = f"lanes.{operation}.{kind}.{write and write.name}", self.ir.wide(kind)
        offsets = self.ir.offsets
        parameters = self._passing_on(kind, f"{offsets} %given")
        apart = self._apart(operation, kind, write)
        if write is Write.ATOMIC:
            return apart
        body = f"""{_unless_null(values) if write is Write.SUMMED else ""}
            %starts = sub {offsets} %given, {self.ir.ramp(size_of(kind))}
            {self.ir.all_alike("%starts", "%first", "%in_a_row")}
            br i1 %in_a_row, label %row, label %other
            row:
            {self._finish(self.row(operation, kind, write), kind, "i32 %first")}
            other:
            {self._at_one_place(operation, kind, write)}
            {self._in_runs(operation, kind, write)}
            {self._finish(apart, kind, f"{offsets} %given")}"""
        return self.ir.define(name, values, parameters, False, body)

    def _in_runs(self, operation: str, kind: str, write: Write | None) -> str:
        """Returns early if some register's lanes are in a row, as where a vector has two rows of an
        array. Those go together, and the others lane by lane."""
        ir, values, size = self.ir, self.ir.wide(kind), size_of(kind)
        if ir.width <= _REGISTER:
            return ""
        piece, leads = f"<{_REGISTER} x {kind}>", range(0, ir.width, _REGISTER)
        order = ", ".join(f"i32 {lane - lane % _REGISTER}" for lane in range(ir.width))
        lines = [
            f"""%defined = freeze {ir.offsets} %starts
            %leads = shufflevector {ir.offsets} %defined, {ir.offsets} poison,
                {ir.offsets} <{order}>
            %follows = icmp eq {ir.offsets} %defined, %leads
            %ready = and {ir.masks} %follows, %mask
            %bytes = bitcast {ir.masks} %ready to <{len(leads)} x i8>
            %full = icmp eq <{len(leads)} x i8> %bytes, splat (i8 -1)
            %some = call i1 @llvm.vector.reduce.or.v{len(leads)}i1(<{len(leads)} x i1> %full)
            br i1 %some, label %runs, label %no.runs
            runs:
            %results = alloca {values}
            br label %run0"""
        ]
        one = Memory(ir.narrowed(_REGISTER))._apart(operation, kind, write)
        for n, lead in enumerate(leads):
            t, own = f"run{n}", f"<{_REGISTER} x i32> {ir.ramp(1, lead, _REGISTER)}"
            lines.append(
                f"""{t}:
                %{t}.new = shufflevector {values} %new, {values} poison, {own}
                %{t}.is_full = extractelement <{len(leads)} x i1> %full, i32 {n}
                br i1 %{t}.is_full, label %{t}.row, label %{t}.lanes
                {t}.row:
                %{t}.start = extractelement {ir.offsets} %defined, i32 {lead}
                %{t}.first = add i32 %{t}.start, {lead * size}
                %{t}.at = getelementptr i8, ptr %array, i32 %{t}.first
                {self._update(operation, kind, piece, new=f"%{t}.new", prefix=f"{t}.")}
                {_mark(f"%{t}.at") * (write is Write.SUMMED)}
                br label %{t}.done
                {t}.lanes:
                %{t}.mask = shufflevector {ir.masks} %mask, {ir.masks} poison, {own}
                %{t}.given = shufflevector {ir.offsets} %given, {ir.offsets} poison, {own}
                %{t}.any = call i1 @llvm.vector.reduce.or.v{_REGISTER}i1(
                    <{_REGISTER} x i1> %{t}.mask)
                br i1 %{t}.any, label %{t}.each, label %run{n + 1}
                {t}.each:
                %{t}.apart = call {piece} @{one}(ptr %array, <{_REGISTER} x i32> %{t}.given,
                    {piece} %{t}.new, <{_REGISTER} x i1> %{t}.mask, ptr %touched)
                br label %{t}.done
                {t}.done:
                %{t}.found = phi {piece} [ %{t}.result, %{t}.row ], [ %{t}.apart, %{t}.each ]
                %{t}.to = getelementptr {kind}, ptr %results, i32 {lead}
                store {piece} %{t}.found, ptr %{t}.to, align 1
                br label %run{n + 1}"""
            )
        lines.append(f"run{len(leads)}:\n%each = load {values}, ptr %results\nret {values} %each")
        return "\n".join([*lines, "no.runs:"])

    def _at_one_place(self, operation: str, kind: str, write: Write | None) -> str:
        """Returns early from a load or a sum if the lanes turn out to have one offset."""
        values = self.ir.wide(kind)
        if operation == "load":
            quick = f"""%place.at = getelementptr i8, ptr %array, i32 %place
                %one = load {kind}, ptr %place.at, align 1
                %lead = insertelement {values} poison, {kind} %one, i32 0
                %all = shufflevector {values} %lead, {values} poison,
                    {self.ir.offsets} zeroinitializer
                ret {values} %all"""
        elif write in UNUSED_SUMS and operation in SUMS and kind in ("float", "double"):
            quick = self._finish(self.total(operation, kind, kind, write), kind, "i32 %place")
        else:
            return ""
        return f"""{self.ir.all_alike("%given", "%place", "%together")}
            br i1 %together, label %quick, label %apart
            quick:
            {quick}
            apart:"""

    def _update(
        self,
        operation: str,
        kind: str,
        of: str,
        mask: str = "",
        new: str = "%new",
        prefix: str = "",
    ) -> str:
        """Plain code for `operation` with `new` on the value of type `of` at %at. It defines
        %result. The `prefix` goes before those two names."""
        at, result, total = (f"%{prefix}{x}" for x in ("at", "result", "sum"))
        stored = new if operation in ("store", "xchg") else total
        under = f"ptr align 1 {at}, {self.ir.masks} {mask}"
        load = f"{result} = load {of}, ptr {at}, align 1"
        store = f"store {of} {stored}, ptr {at}, align 1"
        if mask:
            reader, writer = (self.ir.intrinsic(f"masked.{x}", kind) for x in ("load", "store"))
            # Without the freeze, LLVM may move the load past a store: see ir/optimiser.py.
            load = f"""%own = call {of} {reader}.p0({under}, {of} poison)
                {result} = freeze {of} %own"""
            store = f"call void {writer}.p0({of} {stored}, {under})"
        if operation == "store":
            load = f"{result} = freeze {of} poison"
        if operation in ("store", "xchg"):
            return f"{load}\n{store}"
        if operation == "load":
            return load
        return f"{load}\n{total} = {operation} {of} {result}, {new}\n{store}"

    def _apart(self, operation: str, kind: str, write: Write | None) -> str:
        name = f"lanes.apart.{self.ir.width}.{operation}.{kind}.{write and write.name}"
        parameters = self._passing_on(kind, f"{self.ir.offsets} %given")
        body = self._lane_by_lane(operation, kind, write)
        return self.ir.define(name, self.ir.wide(kind), parameters, write is not Write.ATOMIC, body)

    def _lane_by_lane(self, operation: str, kind: str, write: Write | None) -> str:
        values, offsets, masks = self.ir.wide(kind), self.ir.offsets, self.ir.masks
        if operation == "load":  # idle lanes read the first element, which spares branches
            pointers, gather = self.ir.wide("ptr"), self.ir.intrinsic("masked.gather", kind)
            return f"""%safe = select {masks} %mask, {offsets} %given, {offsets} zeroinitializer
                %at = getelementptr i8, ptr %array, {offsets} %safe
                %found = call {values} {gather}.v{self.ir.width}p0(
                    {pointers} align 1 %at, {masks} splat (i1 true), {values} poison)
                ret {values} %found"""
        step = "%at = getelementptr i8, ptr %array, i32 %given.one\n"
        if write is Write.ATOMIC:
            step += f"%result = atomicrmw {operation} ptr %at, {kind} %new.one monotonic"
        else:
            step += self._update(operation, kind, kind, new="%new.one")
            step += _mark("%at") * (write is Write.SUMMED)
        return self.ir.each_lane([Value(offsets, "%given"), Value(values, "%new")], kind, step)

    def total(self, operation: str, kind: str, into: str, write: Write) -> str:
        """A sum at one offset, which all lanes share, in an array of the type `into`."""
        values, masks = self.ir.wide(kind), self.ir.masks
        summed, folded = write is Write.SUMMED, self.ir.folded(Value(values, "%terms"), "%folded")
        adder = f"@llvm.vector.reduce.fadd.v{folded.length}{suffix_of(kind)}"
        body = f"""{_unless_null(values) * summed}
            %terms = select {masks} %mask, {values} %new, {values} zeroinitializer
            {folded.code}
            %total = call reassoc {kind} {adder}({kind} -0.0, {folded.type} %folded)
            %term = {"bitcast" if into == kind else "fpext"} {kind} %total to {into}
            %at = getelementptr i8, ptr %array, i32 %offset
            {self._update(operation, into, into, new="%term")}{_mark("%at") * summed}
            ret {values} poison"""
        parameters = self._passing_on(kind, "i32 %offset")
        name = f"lanes.total.{operation}.{kind}.{into}.{write.name}"
        return self.ir.define(name, values, parameters, True, body)

    def either(self, narrow: str, wide: str, offset: str, converts: bool) -> str:
        """Adds floats by `narrow`, or by `wide` if the array's address says that it has doubles.
        With `converts`, that one takes doubles."""
        floats = self.ir.wide("float")
        passed = self.ir.wide("double" if converts else "float")
        parameters = self._passing_on("float", f"{offset} %offset")
        body = f"""%doubles = getelementptr i8, ptr %array, i64 -1
            %twice = add {offset} %offset, %offset
            %terms = {"fpext" if converts else "bitcast"} {floats} %new to {passed}
            call {passed} @{wide}(
                ptr %doubles, {offset} %twice, {passed} %terms, {self.ir.masks} %mask, ptr %touched)
            ret {floats} poison"""
        widened = self.ir.define(f"{narrow}.widened", floats, parameters, not converts, body)
        body = f"""%address = ptrtoint ptr %array to i64
            %tag = trunc i64 %address to i1
            br i1 %tag, label %wide, label %narrow
            wide:
            {self._finish(widened, "float", f"{offset} %offset")}
            narrow:
            {self._finish(narrow, "float", f"{offset} %offset")}"""
        return self.ir.define_long(f"{narrow}.either", floats, parameters, body)

    def unless_tagged(self, exchange: str, load: str, kind: str, offset: str) -> str:
        """Takes a cotangent by `exchange`, or by `load` if its address says to leave it alone."""
        values, parameters = self.ir.wide(kind), self._passing_on(kind, f"{offset} %offset")
        body = f"""%address = ptrtoint ptr %array to i64
            %tag = trunc i64 %address to i1
            br i1 %tag, label %read, label %take
            read:
            %untagged = getelementptr i8, ptr %array, i64 -1
            %found = call {values} @{load}({parameters.replace("%array", "%untagged")})
            ret {values} %found
            take:
            {self._finish(exchange, kind, f"{offset} %offset")}"""
        return self.ir.define_long(f"{exchange}.either", values, parameters, body)


def _unless_null(values: str) -> str:
    return f"""%unwanted = icmp eq ptr %array, null
        br i1 %unwanted, label %skip, label %wanted
        skip:
        ret {values} poison
        wanted:"""


def _mark(at: str) -> str:
    return f"""
        {at}.address = ptrtoint ptr {at} to i64
        {at}.page = lshr i64 {at}.address, {PAGE_BITS}
        {at}.number = and i64 {at}.page, {PAGE_MARKS - 1}
        {at}.mark = getelementptr i8, ptr %touched, i64 {at}.number
        store i8 1, ptr {at}.mark"""
