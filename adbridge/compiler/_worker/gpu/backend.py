"""A thread's function as the CUDA C++ kernel that a launch runs. Its arguments come in slots."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ..._abi.checks import Alarm
from ..._abi.dtypes import DTYPES, WIDER
from ..._abi.refusals import NoDerivative
from ..analysis.objects import UNKNOWN, is_block_move
from ..intrinsics.guards import ALARM
from ..intrinsics.threads import COLLECTIVES, HAND_OVER, JOIN, TAKE_OVER
from ..ir import optimiser
from ..ir.cfg import closure
from ..ir.nodes import Instruction
from ..kernel.induction import constant_count, inductions, launch_sizes
from ..kernel.nodes import Kernel, Loop, instructions, walk
from ..kernel.structurise import structurise
from ..legalise import control
from ..optimise.sums import is_sum, long_sum_names, simple_atomics
from ..rewrite.unrolling import MOST_IN_REGISTERS, local_bytes
from ..thread import Thread
from ..toolchain import cpp, nvidia
from .printer import memory
from .printer.statements import Printer, indented, unit
from .printer.syntax import Expression, call, cast, integer_type, unary

_WAVE_BYTES, _WORD = 48, 4
_MOST_UNROLLED = 8192
"""Instructions of one loop, afterwards."""
_SHORT = 32
"""Instructions. A longer body has enough work of its own while it waits for a load."""
_UNITS = {1: "char", 2: "short", 4: "int"}
IDS = "threadIdx", "blockIdx", "blockDim", "gridDim"


def array_type(thread: Thread, printer: Printer, slot: int) -> str:
    """The type of a slot's numbers."""
    argument = thread.instance.slots.argument_of(slot)
    scalar = DTYPES[thread.instance.args[argument].dtype]
    if scalar.name.startswith("uint"):
        return integer_type(8 * scalar.bytes, False)
    is_widened = argument in thread.activity.widened and slot not in thread.activity.narrowed
    return printer.types(WIDER.get(scalar.llvm, scalar.llvm) if is_widened else scalar.llvm)


def slots_type(thread: Thread) -> str:
    words = thread.instance.slots.total + thread.guard_slots.total
    return f"struct Slots {{ char* at[{words}];{' char* handed;' * thread.hands_over} }};"


def adjoints_of_halves(thread: Thread) -> frozenset[int]:
    """As in `Code`."""
    slots, arguments = thread.instance.slots, thread.activity.only_halves
    adjoints = filter(slots.is_adjoint, range(slots.count))
    return frozenset(slot for slot in adjoints if slots.argument_of(slot) in arguments)


def note_divisors(thread: Thread) -> None:
    """The integer scalars that a divisor follows from. A division by one that might be 0 or -1
    takes extra steps, which NVRTC drops if the launch tells it that the number is positive."""
    known, scalars = thread.function.definitions(), thread.scalar_parameters
    divisions = (x for x in thread.function if x.opcode in ("sdiv", "srem", "udiv", "urem"))
    reached = closure(
        (x.operands[1].name for x in divisions),
        lambda name: known[name].uses if name in known and known[name].opcode != "phi" else (),
    )
    slots, args = (scalars[name] for name in reached if name in scalars), thread.instance.args
    thread.divisors = frozenset(at for at in slots if args[at].dtype.startswith(("int", "uint")))


def emit(thread: Thread) -> str:
    """The launch puts the definitions of _runtime/fit.py before it."""
    slots = thread.instance.slots.total + thread.guard_slots.total + thread.hands_over
    if (parameter_bytes := 8 * slots + _WAVE_BYTES) > nvidia.MOST_PARAMETER_BYTES:
        raise NoDerivative(
            f"its derivative has {parameter_bytes} bytes of parameters, and a GPU takes "
            f"{nvidia.MOST_PARAMETER_BYTES}. Pass its largest struct as an array"
        )
    thread.run(control.lower_switches, control.drop_hints, control.give_loops_one_entry)
    optimiser.verify(str(thread.module))
    thread.stages.begin("print")
    adjoints = {x.name: slot for x, slot in simple_atomics(thread).items()}
    objects, long = thread.objects(), {*long_sum_names(thread)}
    assert all(
        x.name in adjoints for x in thread.function if x.address and objects.touched(x) & long
    )
    printer = ThreadPrinter(thread, structurise(thread.function), adjoints)
    text = unit(printer, [slots_type(thread), *printer.kernel_text()])
    thread.stages.dump(text, "cu")
    return text


class ThreadPrinter(Printer):
    barrier = "__barrier_sync(0)"
    """Unlike `__syncthreads`, it lets threads come from different places in the code."""

    def __init__(self, thread: Thread, kernel: Kernel, adjoints: Mapping[str, int]) -> None:
        """`adjoints` has the slot of each of the `simple_atomics`, by its name."""
        super().__init__(thread, kernel)
        self._slots, self._has_waves = adjoints, bool(thread.footprint.allocations)
        self._long, self._halves = {x.slot for x in thread.long_sums}, adjoints_of_halves(thread)
        self._local, self._sizes = local_bytes(thread, kernel), launch_sizes(kernel)
        self._stored = {x.name for x in kernel if x.callee == "malloc"}

    def _declared(self, slot: int, kind: str) -> str:
        _, name, attributes = self.thread.function.parameters[slot]
        own = self.parameter(name, f"slot{slot}", kind)
        return own.replace("* ", "* __restrict__ ") if "noalias" in attributes else own

    def slot_parameters(self) -> Iterator[tuple[str, str]]:
        """Each one's declaration, and its value."""
        thread, layout = self.thread, self.thread.instance.slots
        for slot in range(layout.count):
            kind, word = array_type(thread, self, slot), f"slots.at[{slot}]"
            if thread.instance.arg_at(slot).is_array:
                yield self._declared(slot, f"{kind}*"), f"({kind}*){word}"
            else:
                number = f"reinterpret<{kind}>({word})"
                number = f"divisor<{slot}>({number})" if slot in thread.divisors else number
                yield self._declared(slot, kind), number

    def kernel_text(self) -> Iterator[str]:
        thread, layout = self.thread, self.thread.instance.slots
        pairs = [("const Slots& slots", "slots"), *self.slot_parameters()]
        declared, given = ([*side] for side in zip(*pairs, strict=True))
        for number in range(len(thread.function.parameters) - layout.count):
            declared.append(self._declared(layout.count + number, "char*"))
            given.append(f"shared_memory + shared_bytes / {layout.sets} * {number}")
        declared, given = [*declared, "uint3 blockDim"], [*given, "BLOCK"]
        if self._has_waves:  # these hide the wave's own
            declared += ["Storage& storage", "uint3 blockIdx", "uint3 gridDim"]
            index = ", ".join(f"blockIdx.{axis} + wave.first.{axis}" for axis in "xyz")
            given += ["storage", f"{{{index}}}", "wave.grid"]
        yield f"\nstatic __device__ __forceinline__ void run_thread({', '.join(declared)}) {{"
        yield from (*indented(self.body()), "}")
        yield '\nextern "C" __global__ void __launch_bounds__(THREADS)'
        yield f"adbridge_kernel(const Slots slots{', const Wave wave' * self._has_waves}) {{"
        yield from indented(self._start())
        yield from (f"  run_thread({', '.join(given)});", "}")

    def _start(self) -> Iterator[str]:
        """It zeroes the block's shared memory, since the shadows in it are sums."""
        thread = self.thread
        yield "extern __shared__ __align__(16) char shared_memory[];"
        yield f"unsigned shared_bytes = (size_t)slots.at[{thread.instance.slots.shared_bytes}];"
        yield from ["Storage storage(wave);"] * self._has_waves
        first = ["clear((int*)shared_memory, shared_bytes);"] * bool(thread.shared)
        first += ["*storage.stop = 0;"] * (self._has_waves and thread.has_barriers)
        yield from [*first, f"{self.barrier};"] if first else ()

    def grid_barrier(self, own: str, votes: str) -> str:
        usual = super().grid_barrier(own, votes)
        if not self._has_waves:
            return usual
        return f"MAY_RUN_OUT ? ({own}, storage.meet_grid({votes})) : ({usual})"

    def pragmas(self, loop: Loop) -> list[str]:
        """A copy of the body could not start its loads before the last one's sums, which may be to
        the same place. So it would only take registers. So would many copies of a loop that the
        threads share out, as each has few iterations. Unrolling it all may save a local array."""
        body = [*instructions(loop.body)]
        is_innermost = not any(isinstance(x, Loop) for x in walk(loop.body))
        count = constant_count(self.kernel, loop)
        if not (count and is_innermost) and any(x.name in self._slots for x in body):
            return ["#pragma unroll 1"]
        if not count:
            is_shared_out = any(x.step.name in self._sizes for x in inductions(loop).values())
            return ["#pragma unroll 2"] * (is_shared_out and is_innermost and len(body) <= _SHORT)
        reaches_local = any(self.objects.touched(x) & self._local.keys() for x in body)
        fits = (
            sum(self._local.values()) <= MOST_IN_REGISTERS and count * len(body) <= _MOST_UNROLLED
        )
        return ["#pragma unroll"] * (reaches_local and fits and is_innermost)

    def _may_be_stored(self, pointer: str) -> bool:
        found = self.objects(pointer) or {UNKNOWN}
        return bool(self._stored) and pointer[0] == "%" and bool(found & {*self._stored, UNKNOWN})

    def to_adjoint(
        self, slot: int, adds: bool, kind: str, *operands: Expression | str
    ) -> Expression:
        """A sum or an exchange, of a pointer and a value."""
        start, verb = f"slots.at[{slot}]", "add_to" if adds else "exchange"
        if slot in self._halves:
            narrow = self.types(DTYPES[self.thread.instance.arg_at(slot).dtype].llvm)
            return call(f"{verb}_halves<{slot}, {narrow}>", kind, *operands, start)
        if slot in self._long:
            return call(f"add_to_long_sum<{slot}>", kind, *operands, start)
        return call(f"{verb}_adjoint<{slot}>", kind, *operands)

    def access(self, x: Instruction, given: Sequence[Expression]) -> Expression:
        assert x.address
        kind = self.types(x.type)
        if (slot := self._slots.get(x.name)) is not None:
            pointer, value = cast(given[0], f"{kind}*"), given[1]
            value = unary("-", value) if x.operation == "fsub" else value
            return self.to_adjoint(slot, is_sum(x), kind, pointer, value)
        if x.opcode not in ("load", "store") or not self._may_be_stored(x.address):
            return super().access(x, given)
        size = memory.access_size(x, self.types)
        piece = _UNITS[min(_WORD, size & -size, x.alignment or _WORD)]
        is_certain = set() < self.objects(x.address) <= self._stored
        layout = f"<{kind}, {piece}, {size}, {is_certain:d}>"
        if x.opcode == "load":
            return call(f"storage.read{layout}", kind, given[0])
        return call(f"storage.write{layout}", "void", given[1], memory.fitted(given[0], kind))

    def call(self, x: Instruction, given: Sequence[Expression]) -> Expression:
        if x.callee == "malloc":
            return call("storage.allocate", "char*", given[0])
        if x.callee in (*HAND_OVER.values(), *TAKE_OVER.values()):
            kind = self.types(x.type if x.name else x.operands[-1].type)
            name = f"{'take' if x.name else 'hand'}_over<{given[0]}, {kind}>"
            own = call("rank_in_grid", "size_t", *IDS)
            return call(name, kind if x.name else "void", "slots.handed", own, *given[1:])
        if x.callee == ALARM:  # the driver prints the text, as it does for CUDA's `assert`
            text = self.thread.assertions[int(x.operands[0].name) - Alarm.ASSERTION]
            texts = map(cpp.string_literal, (text, self.thread.instance.source.name))
            return call("fail_assertion", "void", *texts)
        if is_block_move(x) and any(
            self._may_be_stored(v.name) for v in x.operands if v.type == "ptr"
        ):
            source = (given[1], 0) if x.operands[1].type == "ptr" else ("nullptr", given[1])
            return call("Storage::copy", "void", "storage.own", given[0], *source, given[2])
        found = super().call(x, given)
        if x.callee not in COLLECTIVES or not self._has_waves:
            return found
        if x.callee == JOIN:
            found = found._replace(text=f"{found.text[:-1]}, storage.stop)")
        if x.name:
            return call("storage.unless_stopped", found.type, found)
        return found._replace(text=f"{found}, storage.unless_stopped(0)")
