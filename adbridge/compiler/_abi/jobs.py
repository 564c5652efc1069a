"""What the compiler is asked to do, and what it answers.

A job's `repr` is its key in the cache, so it holds only numbers, strings, enums and tuples.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeAlias

from .checks import NO_GUARDS, Guards, Region, Summary
from .indices import Footprint, Node, Path
from .saving import Savable
from .slots import SlotLayout, Steps
from .ttir import TritonProgram

ANY_DTYPE = "void"
FLUSH_SUBNORMALS = "ADBRIDGE_FLUSH_SUBNORMALS"
"""A source that defines it is compiled as by `-ftz=true`."""
NUMBA_ENTRY, SHARED_BYTES = "adbridge_numba", "adbridge_shared_bytes"
"""In the source of a Numba kernel: its function, and the size of its dynamic shared memory."""
SMALL_BLOCK = 256
"""So many threads can each have the most registers that a GPU allows."""
TIMED_RUNS = 8
"""Of each configuration of an autotuned kernel."""


@dataclass(frozen=True)
class ParseJob:
    """Find a kernel in CUDA source. The answer is a `ParsedKernel`."""

    needs: ClassVar[str] = "clang"
    """Its main tool. A compiler's process loads only one."""
    entry: str
    path: str
    text: str | None
    """The source, if it is not the file's content."""
    include_dirs: tuple[str, ...]
    defines: tuple[tuple[str, str], ...]
    template: tuple[tuple[str | int, str], ...]
    """Each argument, after its parameter's name or position."""
    rules: tuple[tuple[str, tuple[str, ...]], ...]
    overload: tuple[str, ...] = ()
    """The types of its parameters, which choose among kernels of one name."""


@dataclass(frozen=True)
class KernelArg:
    """A number or a pointer among a kernel's parameters. A struct has one for each field."""

    name: str
    parameter: int
    """Its position. The variables come after the kernel's own. -1 is no parameter: an array that
    others point `into`, or a size of a grid that runs as one program."""
    path: str
    """The field within that parameter, as C++ writes it: ".size[0]"."""
    type: str
    """A dtype's name; that of a template parameter if it is `open`; or `ANY_DTYPE`."""
    open: bool
    bytes: int
    width: int = 0
    """For a pointer, the numbers in each element: 4 for `float4*`."""
    const: bool = False
    align: int = 1
    rank: int = 0
    """For an accessor's array, the number of its axes."""
    size_of: tuple[str, int] | None = None
    """For a size that goes with an accessor: that array's name, and the axis."""
    follows: tuple[tuple[str, str], ...] = ()
    """For a type that is computed from the open one: each dtype of that, and its own dtype then."""
    into: str = ""
    """For a pointer that is passed as a number: the array whose elements that counts. So the
    compiler sees one array where several pointers share memory."""


class Include(NamedTuple):
    """An `#include` and what it found, so that the cache can tell when it would find more."""

    parent: int
    """The position of the include that led to this one; -1 in the main file."""
    name: str
    quoted: bool
    sha256: str | None


@dataclass(frozen=True)
class DeviceSource:
    """One kernel and all that it reaches, with no includes and no host code."""

    text: str
    name: str
    template_arguments: tuple[str, ...]
    parameter_count: int
    rules: tuple[tuple[str, ...], ...]
    """For each function in `rules=`, the names of its forward, reverse and tangent."""
    variables: tuple[str, ...] = ()
    """The `__constant__` and `__device__` variables that have become parameters."""
    omitted: tuple[tuple[str, str], ...] = ()
    """The names whose definitions did not compile and were left out, each with the errors."""
    triton: TritonProgram | None = None
    """In place of a text."""
    numba: str = ""
    """LLVM IR as Numba writes it, with a function that the text calls."""

    @property
    def has_shared_variables(self) -> bool:
        return "__shared__" in self.text or "addrspace(3)" in self.numba

    @property
    def may_limit_registers(self) -> bool:
        return "launch_bounds" in self.text.lower() or "__maxnreg__" in self.text

    @property
    def flushes_subnormals(self) -> bool:
        return f"#define {FLUSH_SUBNORMALS}" in self.text

    @property
    def may_synchronise(self) -> bool:
        """Whether it mentions barriers or warp operations. Only speed depends on this guess."""
        if self.triton:
            kinds = "reduce", "scan", "dot", "barrier"
            return any(x.name.endswith(kinds) for x in self.triton.operations())
        words = "__sync", "_sync(", "__shfl", "WARP_SHFL", "cooperative_groups", "cub::"
        in_numba = "nvvm.bar", ".sync", "cudaCG"
        return any(x in self.text for x in words) or any(x in self.numba for x in in_numba)


@dataclass(frozen=True)
class ParsedKernel:
    source: DeviceSource
    args: tuple[KernelArg, ...]
    open_types: tuple[str, ...]
    """The template's type parameters that the arrays' dtypes will settle."""
    line: int
    includes: tuple[Include, ...] = ()


@dataclass(frozen=True)
class TritonJob:
    """Find the arrays that a Triton kernel writes. In the answer, all the others are const."""

    needs: ClassVar[str] = "llvmlite"
    kernel: ParsedKernel


@dataclass(frozen=True)
class BoundArg:
    """An argument with its dtype and its role."""

    declared: KernelArg
    dtype: str
    is_array: bool
    """Its slot holds an address: it is a pointer, or a scalar in `dynamic=`."""
    is_input: bool
    is_output: bool
    """An `inout` is both."""
    is_active: bool
    """It has a derivative."""


@dataclass(frozen=True)
class Instance:
    """A kernel with all types settled, and `steps` of differentiation applied."""

    source: DeviceSource
    types: tuple[tuple[str, str], ...]
    """The dtype of each open type parameter."""
    args: tuple[BoundArg, ...]
    steps: Steps
    has_whole_warps: bool = False
    """It is only for launches whose unit, in the sense of `CpuForm`, is a warp."""
    block: tuple[int, ...] = ()
    """If it is only for blocks of this shape."""
    saved_loops: tuple[int, ...] = ()
    """Their places among the `Savable` ones. With any, its last `args` are those of saving.py."""
    converges: bool = False
    """It is only for launches in which all lanes come to each operation for a whole warp."""

    @property
    def slots(self) -> SlotLayout:
        return SlotLayout(len(self.args), self.steps)

    def arg_at(self, slot: int) -> BoundArg:
        return self.args[self.slots.argument_of(slot)]


@dataclass(frozen=True)
class Host:
    """What code for this machine may use."""

    triple: str
    cpu: str
    features: str
    vector_maths: tuple[str, ...]
    """The symbols that its libmvec has."""


WARP = 32


class Variant(enum.Enum):
    FASTEST = enum.auto()
    CHECKED = enum.auto()
    """Reports bad accesses and races."""
    LANES = enum.auto()
    """Uses SIMD lanes even where they are slower, for tests."""


LARGEST_GRID = 1 << 20


class Nest(NamedTuple):
    number: int
    """Its place among the footprint's `nests`."""
    inner: tuple[int, ...]
    """The places in that nest of the loops whose iterations count too."""
    length: int
    """The iterations in one."""
    segments: int


class Checkpoints(NamedTuple):
    """How a pullback runs its long loops in segments. checkpoints/ has the method."""

    loops: tuple[Nest, ...]
    threads: int
    shared: int
    """A block's threads, and its bytes of dynamic shared memory."""


class CpuForm(NamedTuple):
    """All forms of an instance compute the same, for the launches that they suit."""

    variant: Variant = Variant.FASTEST
    width: int = 1
    """The SIMD lanes to use, if the kernel allows."""
    unit: int = 0
    """If it is not 0, lanes get a second copy of the code, for coherent vectors. If it is over 1,
    it divides the block's width, and no axis of the grid is over `LARGEST_GRID`."""
    checkpoints: Checkpoints | None = None
    guards: Guards = NO_GUARDS
    may_speculate: bool = False
    """See `Code.is_speculative`."""


@dataclass(frozen=True)
class SummaryJob:
    """What the checks need to know of the kernel itself. The answer is a `Summary`."""

    needs: ClassVar[str] = "llvmlite"
    instance: Instance


@dataclass(frozen=True)
class SavableJob:
    """The loops whose results the kernel could save for a pullback. The answer is a `Savable`."""

    needs: ClassVar[str] = "llvmlite"
    instance: Instance
    guards: Guards


@dataclass(frozen=True)
class ReadersJob:
    """`Summary.readers`, for the code from which derivatives start. The answer is a `Readers`."""

    needs: ClassVar[str] = "llvmlite"
    instance: Instance


Readers: TypeAlias = tuple[frozenset[int], ...]


@dataclass(frozen=True)
class LayoutJob:
    """Where each argument lies within its parameter, in bytes. The answer is a `Layout`."""

    needs: ClassVar[str] = "llvmlite"
    instance: Instance


Layout: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class CpuJob:
    """The answer to this job and to the next five is a `Code`."""

    needs: ClassVar[str] = "llvmlite"
    instance: Instance
    host: Host
    form: CpuForm = field(default_factory=CpuForm)


@dataclass(frozen=True)
class GpuJob:
    """A derivative as CUDA C++; or the kernel itself, with guards or if NVRTC refuses it."""

    needs: ClassVar[str] = "llvmlite"
    instance: Instance
    checkpoints: Checkpoints | None = None
    guards: Guards = NO_GUARDS
    gathered: tuple[int, ...] = ()
    """With any, it is the launch before these slots' gather, which hands that what it needs."""


@dataclass(frozen=True)
class CubinJob:
    """The answer of a `GpuJob`, fitted to a launch, for an architecture such as "sm_90"."""

    needs: ClassVar[str] = "cupy"
    source: str
    architecture: str
    flushes_subnormals: bool


@dataclass(frozen=True)
class NvrtcJob:
    """The kernel itself for a GPU."""

    needs: ClassVar[str] = "cupy"
    instance: Instance
    capability: int
    threads: int = 0
    """The most in a block. Its registers are limited to fit."""


@dataclass(frozen=True)
class LauncherJob:
    """The host code that launches every CPU kernel."""

    needs: ClassVar[str] = "llvmlite"
    host: Host


@dataclass(frozen=True)
class HandlersJob:
    """The host code by which XLA launches kernels on a GPU, and those of exported programs. It is a
    shared library, so that a machine with no compiler can load it."""

    needs: ClassVar[str] = "llvmlite"
    platform: str


@dataclass(frozen=True)
class PullbackJob:
    """A pullback for people to read. The answer is a `Pullback`."""

    needs: ClassVar[str] = "llvmlite"
    instance: Instance
    guards: Guards
    name: str
    """What the user calls the kernel."""
    why_not_triton: str = ""


CodeJob: TypeAlias = CpuJob | GpuJob | CubinJob | NvrtcJob | LauncherJob | HandlersJob
AnalysisJob: TypeAlias = SummaryJob | SavableJob | ReadersJob | LayoutJob
Job: TypeAlias = ParseJob | TritonJob | AnalysisJob | PullbackJob | CodeJob


class LongSum(NamedTuple):
    """A float32 gradient that the code can sum in float64, and why its terms may be many."""

    slot: int
    is_uniform: bool
    """All threads add at one address."""
    is_indirect: bool
    """An address comes from data."""
    is_in_loop: bool


class Watched(NamedTuple):
    """A region, as checked mode follows it."""

    region: Region
    offset: int
    """In the block's shared memory, if it is there."""
    granule: int
    """The bytes that races are tracked by; 0 if nothing writes to it."""
    is_read: bool


class Residuals(NamedTuple):
    """How a pullback's loops come by the forward's values. Each item is a phrase for `explain`."""

    saved: tuple[str, ...] = ()
    recomputed: tuple[str, ...] = ()
    restored: tuple[str, ...] = ()
    """The shared variables whose earlier contents it puts back."""
    searches: int = 0
    """The loops of which it reverses only the iterations that matter."""
    has_stabilisers: bool = False
    """Whether it takes no derivative through a maximum, as that was found to cancel."""


@dataclass(frozen=True)
class Code:
    """Machine code or CUDA C++, and all that a launch must know of it."""

    binary: bytes
    used: frozenset[int] = frozenset()
    """The slots that it follows or compares."""
    written: frozenset[int] = frozenset()
    sums: frozenset[int] = frozenset()
    """The slots that it only adds to, with no atomics. Each core needs its own copy of them."""
    long_sums: tuple[LongSum, ...] = ()
    widened: frozenset[int] = frozenset()
    """The arguments of a narrow float type that it takes in the wider one, in every set."""
    narrowed: frozenset[int] = frozenset()
    """The slots that are exceptions to that."""
    needs_runtime_activity: bool = False
    """Whether it takes a shadow at its primal's own address to mean "no derivative"."""
    workspaces: frozenset[int] = frozenset()
    """The `nondiff` outputs that carry a derivative from one part of the kernel to another, and the
    `nondiff` arrays that a user's rule is given. They have shadows after all, which start as
    zeros and are thrown away."""
    extrema: frozenset[int] = frozenset()
    """The outputs that hold atomic maxima or minima. A derivative's first launch is the one that
    has them as results, and its second is given those."""
    takes_slots: bool = False
    """It uses what atomic counters return. For an op, its threads must always run in one order."""
    is_speculative: bool = False
    """It has no strong zeros. Its results stand only if they have no NaN."""
    guards: Guards = NO_GUARDS
    aligned: frozenset[int] = frozenset()
    """The arguments whose addresses it computes with, so that their alignment may show."""
    static_shared: int = 0
    dynamic_shared_factor: int = 1
    source: str = ""
    """CUDA C++, in place of a `binary`."""
    wide_source: str = ""
    """With running totals in float64, for a launch that sums a gradient so. Empty if the same."""
    ptx: bytes = b""
    """What a cubin was assembled from."""
    only_added: frozenset[int] = frozenset()
    only_exchanged: frozenset[int] = frozenset()
    """The adjoints whose accesses are all atomics of that one kind, which a launch can simplify."""
    halves: frozenset[int] = frozenset()
    """The adjoints that a GPU's code can take in their own 16-bit type, if it only stores to them,
    or only reads them."""
    divisors: frozenset[int] = frozenset()
    """The C scalars of which a launch tells the `source` whether they are positive."""
    footprint: Footprint = field(default_factory=Footprint)
    lanes: int = 1
    why_not_lanes: str = ""
    why_not_as_tiles: str = ""
    """For a derivative of a Triton kernel that was taken thread by thread."""
    gathers: Gathers | None = None
    tiles: TileCode | None = None
    why_not_triton: str = ""
    """For a GPU, the same derivative as Triton; or else why it has no such form."""
    residuals: Residuals = field(default_factory=Residuals)
    has_barriers: bool = False
    is_cooperative: bool = False
    """It has a barrier for the whole grid, so all of a launch's blocks run at once."""
    needs_one_core: bool = False
    """On the CPU. Such a pullback has no atomics. Such a kernel has some, whose rounding may decide
    how long it loops, and a derivative must find the same."""
    has_warps: bool = False
    """Only for code in lanes, whose vector must then be a warp."""
    has_loops: bool = True
    watched: tuple[Watched, ...] = ()
    lines: tuple[str, ...] = ()
    assertions: tuple[str, ...] = ()
    """These three are for checked mode: its regions; the file and line of each access, warp
    operation and assertion; and the text of each assertion."""


class Term(NamedTuple):
    """One of a pullback's sums into a gradient."""

    part: int
    """The number of the function that computes it."""
    slot: int
    path: Path
    offset: int
    """A node of the footprint."""
    type: str
    is_heavy: bool
    """It takes a loop, or many instructions."""
    handed: tuple[int, ...] = ()
    """The numbers of the values that it needs from a first launch."""


HANDED_DEPTH = 3
"""The most loops around such a value."""


class Handed(NamedTuple):
    bytes: int
    depth: int
    """It has a value in each iteration of so many of a term's loops."""
    sharers: int
    """So many neighbouring threads have the same one."""


class Gathers(NamedTuple):
    """_worker/gpu/gathers.py explains them. For a slot that is among the `terms`, those are all."""

    source: str
    terms: tuple[Term, ...]
    handed: tuple[Handed, ...] = ()


class TilePart(NamedTuple):
    """Some sums that a program can gather."""

    slots: tuple[int, ...]
    keys: tuple[int, ...]
    counts: tuple[int, ...]
    """These two are nodes. The counts are of the loops around the sums, the outermost first."""
    saved_bytes: int
    """By each program of part 0."""


class TileNumbers(NamedTuple):
    """What a launch of one part is told. A program has one iteration of the loops, and of one
    tile's members it takes every `splits`th. Their numbers differ in two digits."""

    part: int
    splits: int = 1
    low_stride: int = 1
    low_count: int = 1
    high_stride: int = 1
    high_count: int = 1


class TileGathers(NamedTuple):
    """_worker/gpu/triton/gathers.py explains them."""

    source: str
    """After those for the slots and their sizes, its function's parameters are the scratch, the
    grid of part 0, the `TileNumbers`, and the most iterations of each loop."""
    nodes: tuple[Node, ...]
    parts: tuple[TilePart, ...]
    sole: tuple[int, ...]
    """The slots that only one sum adds to."""


class TileCode(NamedTuple):
    """A derivative as a `@triton.jit` function."""

    code: Code
    """Its source is a Python module, and its allocations are a whole program's."""
    name: str
    slots: tuple[int, ...]
    guarded: tuple[int, ...]
    """Its parameters are the `slots`, and then these arguments' numbers of elements. If it
    allocates, there follow the scratch, a program's bytes of that, and the first program and the
    sizes of the whole grid."""
    gathers: TileGathers | None = None


class Pullback(NamedTuple):
    text: str
    name: str
    parameters: dict[int, str]
    """Their names, by slot."""
    has_dynamic_shared: bool
    needs_its_block: bool
    """It is only for the instance's `block`."""
    code: Code
    is_triton: bool = False


Answer: TypeAlias = ParsedKernel | Summary | Savable | Readers | Layout | Code | Pullback
