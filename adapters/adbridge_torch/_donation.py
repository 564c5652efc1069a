"""Inside `scan`, an op updates a large `inout` in place if the step has no more use for it.

Nothing tells that in eager mode. So the first steps copy it, and watch whether the old tensor is
used again before it dies. If not, later steps *donate* it: the result takes its memory, and the old
tensor becomes one that raises.
"""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from adbridge import RuleError, Spec
from adbridge.adapter import Call

from ._exchange import NUMPY_DTYPE, execute, lazy_state

LEAST_BYTES = (1 << 20) + 1
"""A smaller tensor is copied sooner than it is given away."""
_WATCHED_STEPS = 2
_FORM = {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")}
_FORM |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__}
"""What does not read a tensor's values."""
donor: ContextVar[Donor | None] = ContextVar("donor", default=None)


@dataclass
class _Site:
    """One input of one of a step's calls."""

    references: int
    """To the tensor, when the first step came here."""
    unused: int = 0
    """The tensors that have died with no further use."""
    is_needed: bool = False


class _Watched(Tensor):
    """The class of a tensor that would have been donated, until it is next used."""

    site: _Site

    @classmethod
    def __torch_function__(cls, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if f in _FORM:
            with torch._C.DisableTorchFunctionSubclass():
                return f(*args, **kwargs or {})
        for x in tree_leaves((args, kwargs)):
            if isinstance(x, _Watched):
                x.site.is_needed = True
                x.release()
        with torch._C.DisableTorchFunctionSubclass():
            return f(*args, **kwargs or {})

    def release(self) -> None:
        del self.site
        self.__class__ = Tensor  # type: ignore[assignment]

    def __del__(self) -> None:
        self.site.unused += 1


class _Donated(Tensor):
    """It has no memory, so C++ cannot read it either."""

    owner: str

    def _refuse(self) -> NoReturn:
        raise RuleError(
            f"adbridge.scan: {self.owner} has updated this tensor in place, as the first steps did "
            "not use it after that call. Pass the op a .clone() of it."
        )

    @classmethod
    def __torch_dispatch__(cls, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        next(x for x in tree_leaves((args, kwargs)) if isinstance(x, _Donated))._refuse()

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __repr__ = data_ptr = numpy = tolist = lambda self, **_: self._refuse()  # type: ignore[assignment]


def _is_alone(x: Tensor) -> bool:
    """No view, NumPy array or graph shares its memory. The storage's object counts as a user."""
    users = torch._C._storage_Use_Count(x.untyped_storage()._cdata)
    return users == 2 and x._use_count() == 1 and weakref.getweakrefcount(x) == 1  # type: ignore[attr-defined]


def _give_away(x: Tensor, owner: str) -> Tensor:
    """Gives a new object with all that `x` was."""
    other = Tensor._make_wrapper_subclass(_Donated, x.shape, dtype=x.dtype, device=x.device)
    other.owner = owner
    torch._C._set_throw_on_mutable_data_ptr(other)
    torch.utils.swap_tensors(x, other)
    return other


class Donor:
    """One loop's. It may give away the copies of `init`, and what its ops have made of those."""

    def __init__(self) -> None:
        self._own = weakref.WeakValueDictionary[int, Tensor]()
        self._watched = weakref.WeakValueDictionary[int, Tensor]()
        self._sites: dict[tuple[Call, int, int], _Site] = {}
        self._calls = Counter[Call]()

    def own(self, leaves: Iterable[Any]) -> None:
        for x in leaves:
            if type(x) is Tensor and not x.requires_grad and x.nbytes >= LEAST_BYTES:
                self._own[id(x)] = x

    @contextmanager
    def in_step(self) -> Iterator[None]:
        self._calls.clear()
        token = donor.set(self if self._own else None)
        try:
            yield
        finally:
            donor.reset(token)

    def close(self) -> None:
        """What has outlived the loop is an ordinary tensor again."""
        for x in [*self._watched.values()]:
            if isinstance(x, _Watched):
                x.release()

    def run(self, call: Call, args: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """The results, if the call could update one of the loop's own tensors."""
        if not any(id(x) in self._own for x in args):
            return None
        specs = [Spec(x.shape, NUMPY_DTYPE[x.dtype]) for x in args]
        if not (updating := call.in_place(specs, args[0].device.type)).updates:
            return None
        self._calls[call] += 1
        given, watched = [*args], []
        for at, _ in updating.updates:
            references = sys.getrefcount(x := args[at])
            site = self._sites.setdefault((call, self._calls[call], at), _Site(references))
            if not self._is_spare(x, site, references, args):
                given[at] = x.clone(memory_format=torch.contiguous_format)
            elif site.unused < _WATCHED_STEPS:
                given[at] = x.clone()
                watched.append((self._own.pop(id(x)), site))
            else:
                del self._own[id(x)]
                given[at] = _give_away(x, call.op.name)
        results = execute(updating, given)
        for x, site in watched:
            x.__class__, x.site, self._watched[id(x)] = _Watched, site, x  # type: ignore[attr-defined]
        self.own(results[result] for _, result in updating.updates)
        return results

    def _is_spare(self, x: Tensor, site: _Site, references: int, args: Sequence[Tensor]) -> bool:
        return (
            id(x) in self._own
            and not (site.is_needed or references > site.references or x.requires_grad)
            and sum(y is x for y in args) == 1
            and x.is_contiguous()
            and not lazy_state(x)
            and _is_alone(x)
        )
