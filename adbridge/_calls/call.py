"""The unit that adapters work with: an op with all but its arrays fixed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, cast, final

from .._base.errors import ArgumentError
from .._base.masks import Mask
from .._base.spec import Array, Spec
from .results import Buffers

Runner: TypeAlias = Callable[[Sequence[Array], Buffers], list[Array]]
T = TypeVar("T")


class OpOptions(Protocol):
    """The public attributes of an `Op`, which are all that a call reads of it."""

    name: str
    devices: tuple[str, ...]
    batched: bool | tuple[str, ...]
    zeroed: bool
    strides: str

    @property
    def vjp_op(self) -> OpOptions: ...
    @property
    def jvp_op(self) -> OpOptions: ...


class FrameworkOps(Protocol):
    """What the derivative of a call needs from a framework. All of it is differentiable."""

    def apply(self, call: Call, args: Sequence[Array]) -> Sequence[Array]:
        """Run `call` as an op of the framework."""

    def spec(self, x: Array) -> Spec: ...

    def zeros(self, spec: Spec, like: Array) -> Array:
        """Zeros on the device of `like`."""


class Record(NamedTuple):
    """What is saved of a call for its derivatives.

    `held` says which inputs are saved. Any other is replaced by its *shape token*: an empty array
    of shape `(*shape, 0)` that the framework derived from it. That keeps the input's shape, and its
    place in the graph, without its memory. An output that is not saved is `None`.
    """

    inputs: Sequence[Array]
    held: Mask
    outputs: Sequence[Array | None]


class Rows(NamedTuple):
    """Which arrays have a leading axis of independent rows.

    Other inputs are shared by all rows, and other outputs are sums over the rows.
    """

    inputs: Mask
    outputs: Mask


class Target(NamedTuple):
    platform: str
    is_exported: bool = False
    """The program may be run by another process, so it must carry the code."""


HOST = Target("cpu")


class CustomCall(Protocol):
    """A call on arrays of fixed shapes, as machine code behind a handler for XLA's FFI. Its buffers
    are contiguous: the inputs, then the results."""

    handler: int
    """Its address."""

    @property
    def target(self) -> str:
        """The name to register the handler under."""

    @property
    def attributes(self) -> Mapping[str, Array]: ...

    @property
    def scratch(self) -> int | None:
        """The bytes of one more result, if it wants one."""

    def mapped(self, buffers: Sequence[Spec], depth: int) -> CustomCall | None:
        """For buffers with `depth` more leading axes, in which an input may have size 1."""


class Native(CustomCall, Protocol):
    """One for the `HOST`, which Python can call too."""

    by_addresses: Callable[..., None]
    """`run` as a function of each buffer's address, which is aligned and not null."""

    def run(self, buffers: Sequence[Array]) -> None: ...


class Varying(Protocol):
    """A `Native` for other values of a call's keywords."""

    @property
    def key(self) -> Hashable:
        """It is equal for calls that one serves."""

    def __call__(self, keywords: Mapping[str, Any]) -> Callable[..., bool] | None:
        """Gives `by_addresses`, unless the keywords need a call of their own. So they do after all
        if that gives false."""


class Call(ABC):
    """A function from arrays to arrays, whose derivatives and batched forms are calls too.

    A call knows no shapes, so it serves dynamic shapes and shards alike. It hashes by identity,
    and asking twice for the same call gives the same object.
    """

    op: OpOptions
    differentiable: Mask
    """Which results have derivatives."""
    repeatable = True
    """A second run gives the same results, so a checkpoint may drop them."""
    chooses_record = False
    """`saving`, `forgetting` and `in_place` are worth asking."""
    updates: tuple[tuple[int, int], ...] = ()
    """Pairs of an input and the result that must be given that input's own memory."""

    def __init__(self) -> None:
        self._related: dict[Hashable, Any] = {}

    def related(self, key: Hashable, make: Callable[[], T]) -> T:
        """Something derived from this call, made once."""
        found: T | None = self._related.get(key)
        if found is None:
            found = self._related.setdefault(key, make())
        return found

    @abstractmethod
    def specs(self, inputs: Sequence[Spec]) -> Sequence[Spec]:
        """The results' shapes and dtypes."""

    @abstractmethod
    def run(self, inputs: Sequence[Array], buffers: Buffers) -> list[Array]:
        """Run the kernel on NumPy or CuPy arrays, on the current device and stream."""

    def runner(self, inputs: Sequence[Spec]) -> Runner | None:
        """`run` for NumPy arrays of just these shapes, if that saves time. It serves until a rule
        is attached."""
        return None

    def may_run_batch(self) -> bool:
        """Whether `run_batch` is worth trying."""
        return False

    def has_batching_rules(self) -> bool:
        """Written by hand. They take precedence over machine code."""
        return self.may_run_batch()

    def run_batch(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        """Run a whole batch at once. False if the op has no way to, and nothing was run."""
        return False

    def custom_call(self, inputs: Sequence[Spec], target: Target) -> CustomCall | None:
        """The call as machine code, if it is a compiled kernel's."""
        return None

    @final
    def native(self, inputs: Sequence[Spec]) -> Native | None:
        return cast(Native | None, self.custom_call(inputs, HOST))

    def varying(self, inputs: Sequence[Spec]) -> Varying | None:
        """If it is `native`, and some of its keywords are only passed on as numbers."""
        return None

    def saving(self, inputs: Sequence[Spec]) -> Call:
        """What to run on the CPU if a gradient will be wanted. It may have further results, which
        have no derivative and spare the pullback some work."""
        return self

    def forgetting(self, inputs: Sequence[Spec], active: Mask) -> tuple[Call, Mask]:
        """The inputs on whose values no derivative by the `active` ones depends, at any order. A
        record may have zeros in their place, if its derivatives are those of the call given."""
        return self, (False,) * len(inputs)

    def in_place(self, inputs: Sequence[Spec], platform: str) -> Call:
        """What to run where the framework can give inputs away. It has the same results, perhaps
        as `updates`, and is not to be differentiated or stored."""
        return self

    def require_record(self) -> None:  # noqa: B027
        """Raise if `forgetting` gave this call, and its rules have changed since."""

    def require(self, platform: str) -> None:
        """Raise what `run` would raise for want of a rule, before anything is compiled."""
        if platform not in self.op.devices:
            raise ArgumentError(
                f"{self.op.name}: the arrays are on {platform}, but the op runs only on "
                f"{' or '.join(self.op.devices)}. Move them there."
            )

    @abstractmethod
    def rows(self, inputs: Sequence[Spec]) -> Rows | None:
        """How the call can be split along the leading axis, if it can."""

    @abstractmethod
    def keeps(self, pushforward: bool = False) -> tuple[Mask, Mask]:
        """The inputs and results that the pullback (and the pushforward, if asked) needs."""

    @abstractmethod
    def pullback(
        self, tracer: FrameworkOps, record: Record, cotangents: Sequence[Array | None], active: Mask
    ) -> list[Array | None]:
        """The gradient of each `active` input, in PyTorch's convention. `None` is zero."""

    @abstractmethod
    def pushforward(
        self, tracer: FrameworkOps, record: Record, tangents: Sequence[Array | None]
    ) -> list[Array | None]:
        """The tangent of each result. `None` is zero."""

    def transpose(
        self, tracer: FrameworkOps, record: Record, cotangents: Sequence[Array | None], active: Mask
    ) -> list[Array | None]:
        """`pullback` in JAX's complex convention: the transpose, not the conjugate transpose."""

        def conjugated(arrays: Sequence[Array | None]) -> list[Array | None]:
            return [
                x.conj() if x is not None and tracer.spec(x).dtype.kind == "c" else x
                for x in arrays
            ]

        return conjugated(self.pullback(tracer, record, conjugated(cotangents), active))

    def record(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        outline: Callable[[Array], Array],
        pushforward: bool = False,
    ) -> Record:
        """What the derivatives need. `outline` makes an array's shape token."""
        saved_inputs, saved_outputs = self.keeps(pushforward)
        return Record(
            [x if keep else outline(x) for x, keep in zip(inputs, saved_inputs, strict=True)],
            saved_inputs,
            [y if keep else None for y, keep in zip(outputs, saved_outputs, strict=True)],
        )
