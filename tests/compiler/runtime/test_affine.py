"""What a launch concludes from random integer arithmetic, against running every thread of it."""

import itertools
import operator
import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from adbridge.compiler._abi.indices import Access, Allocation, Comparison, Loop, Node
from adbridge.compiler._runtime.affine import Scope, variables_in
from adbridge.compiler._runtime.cases import cases
from adbridge.compiler._runtime.collisions import Sharing, sharing
from adbridge.compiler._runtime.launch import Launch
from adbridge.compiler._runtime.storage import most_stored

BITS = 8
"""So few that overflow is common."""
ORDERS = "eq ne slt slt slt sle sgt sge ult ule ugt uge".split()
OPERATIONS = "add add add add sub mul mul shl lshr ashr and or xor udiv sdiv urem srem".split()
OPERATIONS += "smin smax umin umax usub.sat uadd.sat".split()
NUMBERS = 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 12, 16, 24, 64, 127, -1, -2, -4, -8


class Undefined(Exception):
    """In LLVM too, or the loop is too long to follow."""


def signed(x, bits=BITS):
    return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def applied(name, a, b):
    if name in ("sdiv", "srem", "ashr", "smin", "smax", "slt", "sle", "sgt", "sge"):
        a, b = signed(a), signed(b)
    if (name[1:] in ("div", "rem") and not b) or ("sh" in name and not 0 <= b < BITS):
        raise Undefined
    if name in ORDERS:
        return int(getattr(operator, name[-2:])(a, b))
    return {
        **{"add": lambda: a + b, "sub": lambda: a - b, "mul": lambda: a * b, "shl": lambda: a << b},
        **{"shr": lambda: a >> b, "and": lambda: a & b, "or": lambda: a | b, "xor": lambda: a ^ b},
        **{"div": lambda: int(a / b), "rem": lambda: a - b * int(a / b)},
        **{"min": lambda: min(a, b), "max": lambda: max(a, b)},
        **{"sub.sat": lambda: max(a - b, 0), "add.sat": lambda: min(a + b, 2**BITS - 1)},
    }[name if name in ("add", "sub", "mul", "shl", "and", "or", "xor") else name[1:]]()


class Kernel:
    """Branches and loops, each inside the last, with some accesses among them."""

    def __init__(self, rng):
        self.rng, self.nodes, self.path, self.accesses = rng, [], [], []
        self.launch = Launch(
            (rng.randint(1, 3), 1, 1), (rng.randint(1, 6), rng.randint(1, 2), 1), 0
        )
        self.values = [self.node("id", number=axis) for axis in (0, 1, 3)]
        self.values.append(self.sum(self.values[0], self.values[2], self.launch.block[0]))
        for _ in range(rng.randint(0, 3)):
            self.compute()
            self.path.append(self.loop() if rng.random() < 0.4 else self.comparison())
            if rng.random() < 0.15:
                self.access()
        self.compute()
        self.access()
        if rng.random() < 0.3:
            self.access(self.node("add", self.values[-1], self.constant()))

    def node(self, name, *operands, number=0, bits=BITS):
        in_loop = name == "counter" or any(self.nodes[i].in_loop for i in operands)
        self.nodes.append(Node(name, bits, operands, number, in_loop))
        return len(self.nodes) - 1

    def constant(self, number=None):
        return self.node("constant", number=self.rng.choice(NUMBERS) if number is None else number)

    def value(self, constant=0.0):
        return (
            self.constant() if self.rng.random() < constant else self.rng.choice(self.values[-5:])
        )

    def sum(self, a, b, factor=None):
        return self.node("add", a, self.node("mul", b, self.constant(factor)))

    def compute(self):
        for _ in range(self.rng.randint(0, 3)):
            kind = self.rng.random()
            if kind < 0.4:
                made = self.sum(self.value(), self.value())
            elif kind < 0.5:
                a, by = self.value(), self.constant()
                made = self.sum(self.node("sdiv", a, by), self.node("srem", a, by))
            elif kind < 0.57:
                test = self.node(self.rng.choice(ORDERS), self.value(0.3), self.value(0.7), bits=1)
                made = self.node("select", test, self.value(0.3), self.value(0.3))
            elif kind < 0.62:
                a, name = self.value(), self.rng.choice(["smin", "umin"])
                made = self.node(
                    "sub", a, self.node(name, *self.rng.sample([a, self.value(0.7)], 2))
                )
            elif kind < 0.68:  # in bands, as a product's tiles are ordered
                a, by, band = self.value(), self.constant(), self.constant()
                across = self.node("udiv", self.node("urem", a, band), by)
                made = self.sum(
                    self.node("urem", a, by), self.sum(across, self.node("udiv", a, band))
                )
            else:
                made = self.node(self.rng.choice(OPERATIONS), self.value(0.1), self.value(0.7))
            self.values.append(made)

    def comparison(self, left=None):
        return Comparison(self.rng.choice(ORDERS), left or self.value(0.1), self.value(0.7))

    def loop(self):
        counter, step = self.node("counter", bits=64), self.value(0.9)
        gone = self.node("mul", self.node("trunc", counter), step)
        self.values.append(self.node("add", self.value(0.4), gone))
        return Loop(counter, (self.comparison(self.node("add", self.values[-1], step)),))

    def access(self, index=None):
        offset = self.node(self.rng.choice(["sext", "zext"]), index or self.values[-1], bits=64)
        self.accesses.append(Access(tuple(self.path), 0, offset, self.rng.choice([1, 1, 1, 2])))

    def evaluate(self, at, known):
        name, bits, operands, number, _ = self.nodes[at]
        x = [self.evaluate(operand, known) for operand in operands]
        if name in ("id", "counter", "constant"):
            found = number if name == "constant" else known[name, number if name == "id" else at]
        elif len(x) == 1:
            found = signed(x[0]) if name == "sext" else x[0]
        else:
            found = x[2 - x[0]] if name == "select" else applied(name, *x)
        return found % 2**bits

    def arrivals(self, path, known):
        """The ids and counters with which one thread comes to the end of a path."""

        def holds(test, known):
            return applied(test.predicate, *(self.evaluate(side, known) for side in test[1:]))

        if not path:
            yield known
        elif isinstance(path[0], Comparison):
            yield from self.arrivals(path[1:], known) if holds(path[0], known) else ()
        else:
            for count in range(40):
                yield from self.arrivals(path[1:], now := known | {("counter", path[0][0]): count})
                if not holds(path[0].tests[0], now):
                    return
            raise Undefined

    def visits(self, access):
        for ids in itertools.product(*map(range, (*self.launch.block[:2], self.launch.grid[0]))):
            known = {("id", axis): index for axis, index in zip((0, 1, 3), ids, strict=True)}
            for arrival in self.arrivals(access.path, known):
                yield ids, signed(self.evaluate(access.offset, arrival), 64), arrival


def value_of(form, known):
    def own(x):
        if x.kind in ("id", "counter"):
            return known[x.kind, x.key]
        return divmod(value_of(x.key[0], known), x.key[1])[x.kind == "remainder"]

    return form.constant + sum(factor * own(x) for x, factor in form.terms)


def check_cases(found, visits, seed):
    ranges = [x.scope.range(x.form) for x in found]
    assert all(any(low <= offset <= high for low, high in ranges) for _, offset, _ in visits), seed
    forms = [form for x in found for form in (x.form, *x.gaps)]
    if all(x.kind != "other" for form in forms for x in variables_in(form)):
        for _, offset, known in visits:
            own = (x for x in found if all(value_of(gap, known) >= 0 for gap in x.gaps))
            assert [value_of(x.form, known) for x in own] == [offset], seed


def check(seed):
    """Gives what was proved."""
    kernel = Kernel(random.Random(seed))
    root, touched = Scope(kernel.nodes, kernel.launch, []), []
    proved = sharing(root, kernel.accesses, kernel.launch.block + kernel.launch.grid)
    for access in kernel.accesses:
        try:
            whole = [*kernel.visits(access)]
        except Undefined:
            return None
        scope, visits = root.at(access.path), [x[:2] for x in whole]
        check_cases(cases(scope, access.offset), whole, seed)
        low, high = scope.range(scope.read(access.offset, True))
        assert all(scope.is_reached and low <= offset <= high for _, offset in visits), seed
        each = Allocation(access.path, kernel.constant(16), False)
        passes = Counter(ids for ids, _ in visits)
        assert 16 * max(passes.values(), default=0) <= most_stored(root, [each]), seed
        touched += [(offset + i, ids) for ids, offset in visits for i in range(access.bytes)]
    counted = touched if proved is Sharing.ONE_ACCESS else set(touched)
    assert not proved or len(counted) == len({offset for offset, _ in touched}), seed
    return proved if len(touched) > 3 else None


@settings(max_examples=800)
@given(st.integers(0, 2**32))
def test_ranges_loop_bounds_and_proofs_are_true(seed):
    check(seed)


def test_those_kernels_give_every_answer():
    assert set(map(check, range(400))) == {None, *Sharing}
