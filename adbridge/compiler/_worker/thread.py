"""What passes work on: one thread's module, and what is known about it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import compress, cycle
from typing import TypeVar

from .._abi.checks import NO_GUARDS, Guards, GuardSlots, Place, Region, Space
from .._abi.indices import Footprint
from .._abi.jobs import Instance, LongSum, Residuals
from .analysis.objects import Objects
from .intrinsics import table
from .intrinsics.opaque import Opaque
from .intrinsics.threads import BARRIER, COLLECTIVES, FOR_THE_GRID, SYNCWARP
from .ir import optimiser
from .ir.function import Function
from .ir.module import Module
from .stages import Stages

T = TypeVar("T")
ASSERTION_FAILED = "adbridge_assertion_failed"
"""A front end's name for a failed assertion. It takes the text of what failed."""
KEEP_SIMPLE = "nounwind", "noimplicitfloat", "optsize", '"no-builtins"'
"""Until a target is known: no vector instructions, no unrolling, and no new library calls."""


@dataclass
class Shared:
    """A `__shared__` variable. All `extern` ones are one, which has no size."""

    name: str
    bytes: int | None
    scalars: set[str]
    """The scalar types in its declaration."""
    item_bytes: int

    @property
    def region(self) -> Region:
        return Region(Space.SHARED, self.name, self.bytes, self.item_bytes)


@dataclass
class ActivityAnalysis:
    """What differentiation and the launch must know of a function. Its parameters are the kernel's
    arguments, and then the shared variables; numbers here are their positions."""

    is_active: list[bool] = field(default_factory=list)
    needs_runtime_activity: bool = False
    """Whether a pointer is chosen at run time between memory with a shadow and memory without.
    A shadow at its primal's own address then means that there is none."""
    workspaces: frozenset[int] = frozenset()
    """As in `Code`."""
    wide_objects: set[str] = field(default_factory=set)
    """The objects whose narrow floats are to be held in the wider type."""
    widened: set[int] = field(default_factory=set)
    """The parameters among them."""
    only_halves: set[int] = field(default_factory=set)
    """The arrays among those that are accessed under their own 16-bit type alone."""
    narrowed: set[int] = field(default_factory=set)
    """As in `Code`."""


@dataclass
class Thread:
    module: Module
    entry: str
    """The name of the function that one thread runs."""
    instance: Instance
    stages: Stages
    guards: Guards = NO_GUARDS
    is_for_people: bool = False
    """Whether it is to stay as like its source as may be."""
    is_large: bool = False
    """Whether it is for a large launch on the CPU, which repays longer code."""
    is_for_gpu: bool = False
    """Whether it is a derivative's, for a GPU alone."""
    hands_over: bool = False
    """Whether it is the launch before a gather, and fills a table for that."""
    helpers: str = ""
    """A module with the functions that its operations on tiles call."""
    was_derived_as_tiles: bool = False
    has_lost_effects: bool = False
    """Whether it had prints or fences, which a derivative does without."""
    shared: list[Shared] = field(default_factory=list)
    rules: list[tuple[str, ...]] = field(default_factory=list)
    """For each function in `rules=`, its own symbol and those of the rule's parts."""
    has_barriers: bool = False
    """Whether threads synchronise, in a block or in a warp."""
    is_cooperative: bool = False
    """It has a barrier for the whole grid."""
    has_warp_barriers: bool = False
    """Whether the kernel itself orders the accesses of a warp's lanes."""
    lines: tuple[str, ...] = ()
    assertions: tuple[str, ...] = ()
    """`Code` has both, for checked mode."""
    opaque: Opaque = field(default_factory=Opaque)
    activity: ActivityAnalysis = field(default_factory=ActivityAnalysis)
    scratch: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each float type that a block reduces, the shared variable that the raised tree has left
    free: its position among the parameters, and its bytes."""
    needs_its_block: bool = False
    """Whether it is right only for the instance's own size of block."""
    has_stabilisers: bool = False
    """Whether a maximum was found to cancel."""
    extrema: set[str] = field(default_factory=set)
    """The objects in which it takes a maximum or a minimum of floats by atomics."""
    takes_slots: bool = False
    """As in `Code`. The kernel and its derivatives must then round alike: if one thread branched
    differently, all later threads would get other slots."""
    counters: set[str] = field(default_factory=set)
    """The results of its atomic counters, in a derivative."""
    has_doubles: bool = False
    """Whether the kernel's own arithmetic may use float64."""
    in_bounds: set[Place] = field(default_factory=set)
    """The shared variables that need no guards after all, in the instance's own size of block."""
    fused_sums: set[str] = field(default_factory=set)
    """On a GPU, those that run only if a launch does not meet the conditions of a `Fusion`."""
    lanes_own_sums: set[str] = field(default_factory=set)
    """And those that run only if a warp's lanes may part."""
    divisors: frozenset[int] = frozenset()
    """As in `Code`."""
    residuals: Residuals = field(default_factory=Residuals)
    long_sums: tuple[LongSum, ...] = ()
    footprint: Footprint = field(default_factory=Footprint)

    @property
    def function(self) -> Function:
        return self.module.functions[self.entry]

    @property
    def has_whole_warps(self) -> bool:
        return self.instance.has_whole_warps

    @property
    def rule_functions(self) -> list[str]:
        """They are called, and never inlined."""
        return [name for rule in self.rules for name in rule]

    @property
    def guard_slots(self) -> GuardSlots:
        return GuardSlots(self.instance.slots.total, len(self.instance.args), self.guards)

    @property
    def scalar_parameters(self) -> dict[str, int]:
        """Those that point to a C scalar, each with its argument's position."""
        pairs = enumerate(zip(self.instance.args, self.function.parameter_names, strict=False))
        return {name: i for i, (arg, name) in pairs if not arg.is_array}

    @property
    def constant_parameters(self) -> list[str]:
        """The pure inputs and the C scalars, which no thread writes."""
        pairs = zip(self.function.parameter_names, self.instance.args, strict=False)
        return [name for name, arg in pairs if not arg.is_output]

    def argument_place(self, position: int) -> Place:
        return Place(Space.ARGUMENT, self.instance.args[position].declared.name)

    @property
    def has_warps(self) -> bool:
        return not (COLLECTIVES - {BARRIER}).isdisjoint(self.module.callees())

    def note_collectives(self) -> None:
        self.has_barriers = not COLLECTIVES.isdisjoint(self.module.callees())
        self.has_warp_barriers = SYNCWARP in self.module.callees()
        code = (x for function in self.module.definitions() for x in function)
        votes = (x.operands[0].name for x in code if x.callee == BARRIER)
        self.is_cooperative = self.has_barriers and (
            self.is_cooperative or str(FOR_THE_GRID) in votes
        )

    def objects(self) -> Objects:
        return Objects(self.function, self.rule_functions)

    def active(self) -> set[str]:
        """The floats and objects that may depend on an active parameter."""
        sources = compress(self.function.parameter_names, cycle(self.activity.is_active))
        return self.objects().active([*sources])

    def noalias(self, set_number: int = 0) -> list[bool]:
        """For each argument of a set, whether only this thread's own pointer changes it. A bare
        launch may pass one array twice; and across a barrier, other threads change the outputs
        and all shadows, which are the sets after the first."""
        is_derivative = bool(self.instance.steps)
        return [
            is_derivative and not (self.has_barriers and (arg.is_output or set_number > 0))
            for arg in self.instance.args
        ]

    def optimise(self, *passes: str) -> None:
        """By LLVM's own passes."""
        self.declare_callees()
        self.module = optimiser.optimised(self.module, *passes)

    def inline(self, roots: list[str], *passes: str) -> None:
        self.declare_callees()
        self.module = optimiser.inlined(self.module, roots, *passes)

    def is_one_function(self) -> bool:
        """Whether it calls no other that the module defines."""
        return self.function.callees().isdisjoint(x.name for x in self.module.definitions())

    def copy(self) -> Thread:
        """For passes that may give up. Only the module and the entry are the copy's own."""
        return replace(self, module=Module(str(self.module)))

    def declare_callees(self) -> None:
        """So a pass can call an intrinsic without declaring it."""
        for name in sorted(self.module.callees() - self.module.functions.keys()):
            if line := table.declaration(name) or self.opaque.declaration(name):
                self.module.add(line)

    def run(self, *passes: Callable[[Thread], None]) -> None:
        self.run_on(self, *passes)

    def run_on(self, state: T, *passes: Callable[[T], None]) -> None:
        """For passes that share more than the thread. Each goes by its function's name."""
        for one in passes:
            self.stages.begin(one.__name__)
            one(state)
            self.finish_stage()

    def finish_stage(self) -> None:
        self.declare_callees()
        if self.stages.verifies:
            self.stages.dump(text := str(self.module))
            optimiser.verify(text)
