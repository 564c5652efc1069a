"""Slices a function's integer arithmetic out of it, in the form of _abi/indices.py."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence

from ..._abi.indices import OPPOSITES, Comparison, Loop, Node, Path
from ..intrinsics.threads import THREAD_ID
from ..ir import cfg, optimiser
from ..ir.function import Function
from ..ir.module import Module
from ..ir.nodes import Instruction, Value
from ..ir.types import element_of, integer_of, is_integer, is_scalar, is_vector, size_of

_DEEPEST = 64
OPERATIONS = frozenset(
    "add sub mul shl lshr ashr and or xor udiv sdiv urem srem zext sext trunc smin smax umin umax "
    "usub.sat uadd.sat ctlz select".split()
)
_EXACT = {"constant", "scalar", *OPPOSITES, *OPERATIONS} - {"ctlz", "uadd.sat"}
_TRUTHS = {"true": True, "false": False}


def _bits(kind: str) -> int:
    return int(kind[1:]) if is_integer(kind) and not is_vector(kind) else 64


class Slicer:
    """`scalars` has the parameters that point to a C scalar, each with its argument's position.
    `nodes` is the table so far, which this extends."""

    def __init__(
        self,
        module: Module,
        function: Function,
        scalars: Mapping[str, int],
        nodes: tuple[Node, ...] = (),
    ) -> None:
        self._module, self._function, self._scalars = module, function, scalars
        self.nodes = [*nodes]
        self._objects = {*function.parameter_names, *module.globals}
        self.known = function.definitions()
        self.home = {x: block for block, code in function.blocks.items() for x in code}
        self._dominators = cfg.dominators(function)
        self._sources: dict[str, list[str]] = {block: [] for block in function.blocks}
        for block, target in cfg.edges(function):
            self._sources[target].append(block)
        found = [(cfg.entries(function, loop), set(loop)) for loop in cfg.loops(function)]
        self.is_reducible = all(len(heads) == 1 for heads, _ in found)
        self.loops = {heads[0]: blocks for heads, blocks in found if heads}
        """Each one's blocks, by its header; outer ones first."""
        self._looping = cfg.looping_blocks(function)
        self._found: dict[Value, int] = {}
        self._counters: dict[str, int] = {}
        self._arrivals: dict[str, Path] = {}
        self._summaries: dict[str, Loop] = {}
        self._sizes: dict[str, int] = {}

    def _add(self, operation: str, bits: int, *operands: int, number: int = 0) -> int:
        in_loop = operation == "counter" or any(self.nodes[i].in_loop for i in operands)
        self.nodes.append(Node(operation, bits, operands, number, in_loop))
        return len(self.nodes) - 1

    def _constant(self, number: int, bits: int = 64) -> int:
        return self._add("constant", bits, number=number)

    def chosen(self, test: int, one: int, other: int) -> int:
        return self._add("select", self.nodes[one].bits, test, one, other)

    def is_exact(self, position: int, ids: Container[int] = range(12)) -> bool:
        """Whether a launch can work a node out, for each value of these of a thread's ids."""
        nodes = (self.nodes[at] for at in cfg.closure([position], lambda n: self.nodes[n].operands))
        return all(x.number in ids if x.operation == "id" else x.operation in _EXACT for x in nodes)

    def unknown(self) -> int:
        """A number that may be anything, each time."""
        self.nodes.append(Node("unknown", 64, in_loop=True))
        return len(self.nodes) - 1

    def node(self, value: Value, depth: int = 0) -> int:
        """A pointer's is its offset in whichever object it points into."""
        if value in self._found:
            return self._found[value]
        bits, x = _bits(value.type), self.known.get(value.name)
        found = None
        if (number := integer_of(value.name)) is not None:
            found = self._constant(number, bits)
        elif value.name in self._objects or (x and x.opcode == "alloca"):
            found = self._constant(0)
        elif x and depth < _DEEPEST and not is_vector(x.type):
            found = self._computed(x, bits, depth + 1)
        if found is None:
            found = len(self.nodes)
            in_loop = x is not None and self.home[x] in self._looping
            self.nodes.append(Node("unknown", bits, in_loop=in_loop))
        return self._found.setdefault(value, found)

    def _computed(self, x: Instruction, bits: int, depth: int) -> int | None:
        name, operands = x.intrinsic or x.opcode, x.operands
        if x.callee == THREAD_ID and operands[0].name.isdigit():
            return self._add("id", bits, number=int(operands[0].name))
        if name == "load" and operands[0].name in self._scalars and is_integer(x.type):
            return self._add("scalar", bits, number=self._scalars[operands[0].name])
        if name == "getelementptr":
            return self._offset(x, depth)
        if name == "phi" and self.home[x] in self.loops:
            return self._recurrence(x, bits, depth)
        if name == "icmp" and is_integer(operands[0].type):
            return self._add(x.operation, bits, *(self.node(side, depth) for side in operands))
        if name in ("phi", "freeze"):
            if any(self._leaves_a_loop(source, self.home[x]) for source in x.labels):
                return None
            first, *others = (self.node(choice, depth) for choice in dict.fromkeys(operands))
            if not others:
                return first
            self.nodes.append(Node("phi", bits, (first, *others), 0, self.home[x] in self._looping))
            return len(self.nodes) - 1
        if name == "abs":
            own = self.node(operands[0], depth)
            return self._add(
                "smax", bits, own, self._add("sub", bits, self._constant(0, bits), own)
            )
        if name not in OPERATIONS:
            return None
        name = "add" if x.is_addition else name
        given = operands[:1] if name == "ctlz" else operands
        return self._add(name, bits, *(self.node(operand, depth) for operand in given))

    def _leaves_a_loop(self, source: str, target: str) -> bool:
        return any(source in blocks and target not in blocks for blocks in self.loops.values())

    def _offset(self, x: Instruction, depth: int, start: int | None = None) -> int | None:
        total, element = self.node(x.operands[0], depth) if start is None else start, x.element
        for index in x.operands[1:]:
            if not element:  # a field of a struct, which the optimiser seldom leaves
                return None
            if element not in self._sizes:
                self._sizes[element] = (
                    size_of(element)
                    if is_scalar(element)
                    else optimiser.allocation_size(self._module, element)
                )
            wide = self._add("sext", 64, self.node(index, depth))
            scaled = self._add("mul", 64, wide, self._constant(self._sizes[element]))
            total, element = self._add("add", 64, total, scaled), element_of(element)
        return total

    def _counter(self, header: str) -> int:
        if header not in self._counters:
            self._counters[header] = self._add("counter", 64)
        return self._counters[header]

    def _is_outside(self, name: str, header: str) -> bool:
        return name not in self.known or self.home[self.known[name]] not in self.loops[header]

    def _first_and_next(self, phi: Instruction) -> tuple[str, str] | None:
        """Of a loop's variable."""
        blocks = self.loops[self.home[phi]]
        starts = {v for v, block in phi.incoming if block not in blocks}
        nexts = {v for v, block in phi.incoming if block in blocks}
        return (starts.pop(), nexts.pop()) if len(starts) == len(nexts) == 1 else None

    def _update(self, phi: Instruction) -> tuple[Value, Instruction] | None:
        """A loop variable's first value, and the instruction that takes it to the next, if the
        other operands of that stay the same in the loop."""
        if not (values := self._first_and_next(phi)) or not (x := self.known.get(values[1])):
            return None
        changing = [v.name for v in x.operands if not self._is_outside(v.name, self.home[phi])]
        is_first = x.operands[:1] == (Value(phi.type, phi.name),) or x.opcode == "add"
        return (Value(phi.type, values[0]), x) if changing == [phi.name] and is_first else None

    def _recurrence(self, phi: Instruction, bits: int, depth: int) -> int | None:
        values = self._first_and_next(phi) or ()
        if len(numbers := [n for n in map(integer_of, values) if n is not None]) == 2:
            # So the optimiser writes the counter of a loop with two iterations.
            later = self._add("umin", 64, self._counter(self.home[phi]), self._constant(1))
            gone = self._add("mul", bits, later, self._constant(numbers[1] - numbers[0], bits))
            return self._add("add", bits, self._constant(numbers[0], bits), gone)
        if not (update := self._update(phi)):
            return None
        (start, x), counter = update, self._counter(self.home[phi])
        step = None
        if x.opcode == "getelementptr":
            step = self._offset(x, depth, self._constant(0))
        elif x.opcode in ("add", "sub"):
            step = self.node(next(v for v in x.operands if v.name != phi.name), depth)
        elif self._is_geometric(x) and x.opcode not in ("shl", "mul"):
            self.nodes.append(Node("shrinking", bits, (self.node(start, depth),), in_loop=True))
            return len(self.nodes) - 1
        if step is None:
            return None
        gone = self._add("mul", bits, counter, step)
        return self._add("sub" if x.opcode == "sub" else "add", bits, self.node(start, depth), gone)

    @staticmethod
    def _is_geometric(x: Instruction) -> bool:
        by = integer_of(x.operands[-1].name) or 0
        if x.opcode in ("shl", "lshr", "ashr"):
            return by > 0
        return by > 1 and (x.opcode in ("sdiv", "udiv") or (x.opcode == "mul" and by % 2 == 0))

    def _implied(self, name: str, truth: bool) -> Iterator[Comparison]:
        """By a condition's having this value."""
        if not (x := self.known.get(name)):
            return
        names = [operand.name for operand in x.operands]
        if x.opcode == "icmp" and is_integer(x.operands[0].type):
            predicate = x.operation if truth else OPPOSITES[x.operation]
            if "samesign" in x.flags and predicate in ("ugt", "uge") and names[1].isdigit():
                predicate = f"s{predicate[1:]}"  # the test of a loop that counts down to 0
            for left in self._each_compared(predicate, *x.operands):
                yield Comparison(predicate, self.node(left), self.node(x.operands[1]))
            for right in self._each_bound(predicate, x.operands[1]):
                yield Comparison(predicate, self.node(x.operands[0]), self.node(right))
        elif x.opcode == ("and" if truth else "or"):
            for operand in names:
                yield from self._implied(operand, truth)
        elif x.opcode == "xor" and names[1] == "true":
            yield from self._implied(names[0], not truth)
        elif x.opcode == "select":
            for chosen, other, test in (1, 2, True), (2, 1, False):
                if _TRUTHS.get(names[other]) is (not truth):
                    yield from self._implied(names[0], test)
                    yield from self._implied(names[chosen], truth)
        elif x.opcode == "phi" and self.home[x] not in self.loops:
            possible = {v for v in names if _TRUTHS.get(v) is not (not truth)}
            if len(possible) == 1:
                yield from self._implied(possible.pop(), truth)
        elif x.opcode == "phi":
            truths = [*map(_TRUTHS.get, self._first_and_next(x) or ())]
            if truths == [truth, not truth]:  # a loop with two iterations
                yield Comparison("slt", self._counter(self.home[x]), self._constant(1))

    def _each_compared(self, predicate: str, left: Value, right: Value) -> Iterator[Value]:
        """The optimiser joins `a >= 0 && b >= 0` in `(a | b) >= 0`, and likewise for a limit."""
        x, limit = self.known.get(left.name), integer_of(right.name)
        is_sign = (predicate, limit) in (("sgt", -1), ("sge", 0))
        is_power = predicate == "ult" and limit is not None and limit > 0 and not limit & limit - 1
        extreme = predicate[0] + {"l": "max", "g": "min"}.get(predicate[1], "")
        is_or = x and x.opcode == "or" and "disjoint" not in x.flags
        if x and ((is_or and (is_sign or is_power)) or x.intrinsic == extreme):
            for operand in x.operands:
                yield from self._each_compared(predicate, operand, right)
        else:
            yield left

    def _each_bound(self, predicate: str, right: Value) -> Sequence[Value]:
        """What is less than `min(a, b)` is less than each, as in a loop over a tile."""
        x = self.known.get(right.name)
        if x and x.opcode == "sext" and predicate[0] == "s":
            x = self.known.get(x.operands[0].name)
        extreme = predicate[0] + {"l": "min", "g": "max"}.get(predicate[1], "")
        return x.operands if x and x.intrinsic == extreme else ()

    def _taken(self, source: str, target: str) -> Path:
        branch = self._function.blocks[source][-1]
        if branch.opcode != "br" or len(set(branch.labels)) != 2:
            return ()
        return (*self._implied(branch.operands[0].name, target == branch.labels[0]),)

    def _loop(self, header: str) -> Loop:
        blocks, latches = self.loops[header], self._latches(header)
        exits = cfg.exits(self._function, blocks)
        inner = {b for head, own in self.loops.items() if own < blocks for b in own}
        tests = [
            test
            for block, _ in exits
            if block not in inner and all(block in self._dominators[latch] for latch in latches)
            for target in self._function.blocks[block][-1].labels
            if target in blocks
            for test in self._taken(block, target)
            if isinstance(test, Comparison)
        ]
        geometric = self._geometric(header, exits[0][0]) if len(exits) == 1 and tests else None
        return Loop(self._counter(header), tuple(tests), geometric)

    def _geometric(self, header: str, last: str) -> int | None:
        def inside(name: str) -> list[str]:
            return [] if self._is_outside(name, header) else self.known[name].uses

        names = cfg.closure(self._function.blocks[last][-1].uses, inside)
        code = [self.known[name] for name in names if not self._is_outside(name, header)]
        others = [x for x in code if (x.intrinsic or x.opcode) not in (*OPERATIONS, "icmp")]
        if len(others) != 1 or others[0].opcode != "phi" or self.home[others[0]] != header:
            return None
        update = self._update(phi := others[0])
        is_geometric = update and self._is_geometric(update[1])
        return self.node(Value(phi.type, phi.name)) if is_geometric else None

    def _is_spelt_out(self, name: str, truth: bool) -> bool:
        """Whether the converse of `_implied` holds too."""
        if not (x := self.known.get(name)):
            return False
        names = [operand.name for operand in x.operands]
        if x.opcode == "select":
            others = [i for i in (1, 2) if _TRUTHS.get(names[i]) is (not truth)]
            parts = [(names[0], i == 2) for i in others] + [(names[3 - i], truth) for i in others]
            return bool(parts) and all(self._is_spelt_out(*part) for part in parts)
        if x.opcode == ("and" if truth else "or"):
            return all(self._is_spelt_out(operand, truth) for operand in names)
        if x.opcode == "xor" and names[1] == "true":
            return self._is_spelt_out(names[0], not truth)
        return x.opcode == "icmp" and is_integer(x.operands[0].type)

    def path_has(self, block: str, edge: cfg.Edge) -> bool:
        """Whether the path to `block` has the whole condition for taking this edge."""
        (source, target), branch = edge, self._function.blocks[edge[0]][-1]
        if branch.opcode != "br":
            return False
        if not self._is_spelt_out(branch.operands[0].name, target == branch.labels[0]):
            return False
        if target in self._dominators.get(block, ()) and self._entered_from(target) == [source]:
            return True
        around = [head for head, blocks in self.loops.items() if source in blocks][-1:]
        return any(
            {block, target} <= self.loops[head]
            and cfg.exits(self._function, self.loops[head]) == [(source, other)]
            and all(source in self._dominators[latch] for latch in self._latches(head))
            for head in around
            for other in branch.labels
        )

    def _latches(self, header: str) -> list[str]:
        return [block for block in self._sources[header] if block in self.loops[header]]

    def _entered_from(self, block: str) -> list[str]:
        return [b for b in self._sources[block] if b not in self.loops.get(block, ())]

    def path(self, x: Instruction) -> Path:
        block, steps = self.home[x], list[Comparison | Loop]()
        for above in self._dominators.get(block, ()):
            if above not in self._arrivals:
                sources = self._entered_from(above)
                self._arrivals[above] = self._taken(sources[0], above) if len(sources) == 1 else ()
            steps += self._arrivals[above]
            if block in self.loops.get(above, ()):
                if above not in self._summaries:
                    self._summaries[above] = self._loop(above)
                steps.append(self._summaries[above])
        return tuple(steps)
