"""What a step reads beside its arguments. It must find the same when it runs again."""

from __future__ import annotations

import random
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._functorch import pyfunctorch
from torch.overrides import TorchFunctionMode

from adbridge.adapter import flatten

from .._host.scope import local
from .carries import physical

Restore = Callable[[], Any]


def frozen(f: Any) -> Any:
    """A function with the present values of the variables that it names. A loop over experiments
    often binds them anew before the backward pass."""
    if not isinstance(f, FunctionType):
        return f

    def names(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        yield from (n for x in code.co_consts if isinstance(x, CodeType) for n in names(x))

    def copy(cell: CellType) -> CellType:
        with suppress(ValueError):  # it is empty
            return CellType(cell.cell_contents)
        return cell

    used = {"__builtins__", "__name__", "__package__", "__spec__", *names(f.__code__)}
    scope = {name: f.__globals__[name] for name in used & f.__globals__.keys()}
    made = FunctionType(
        f.__code__, scope, f.__name__, f.__defaults__, (*map(copy, f.__closure__ or ()),)
    )
    made.__kwdefaults__ = f.__kwdefaults__
    return made


class Watch(TorchFunctionMode):
    """Notes the tensors and generators that one step takes from outside."""

    def __init__(self, arguments: Iterable[Any], on_generator: Callable[[Any], None]) -> None:
        super().__init__()
        self._own, self._on_generator = {id(x): x for x in arguments}, on_generator
        self.outside: dict[int, tuple[Tensor, int]] = {}
        """Each with its version before the step."""

    def __torch_function__(self, f: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        for x in flatten([args, [*(keywords or {}).values()]])[0]:
            if isinstance(x, Tensor) and id(x) not in self._own and id(x) not in self.outside:
                self.outside[id(x)] = x, version(x)
        for x in (*args, *(keywords or {}).values()):
            if isinstance(x, torch.Generator):
                self._on_generator(x)
        found = f(*args, **(keywords or {}))
        self._own |= {id(y): y for y in flatten(found)[0] if id(y) not in self.outside}
        return found


def parameters_behind(results: Iterable[Tensor], since: int) -> Iterator[Tensor]:
    """The leaves of the nodes that autograd has numbered from `since` on. Some steps may have
    parameters of their own, which no `Watch` has seen."""
    due: list[Any] = [physical(x).grad_fn for x in results]
    seen = {None, *due}
    for node in due:
        if hasattr(node, "variable"):
            yield node.variable
        elif node and node._sequence_nr() >= since:
            due += (new := {parent for parent, _ in node.next_functions} - seen)
            seen |= new


def version(x: Tensor) -> int:
    return 0 if x.is_inference() else physical(x)._version


class Surroundings:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        devices = {x.device for x in tensors if x.is_cuda}
        self._generators = [torch.default_generator]
        self._generators += [torch.cuda.default_generators[x.index] for x in devices]
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ("cpu", *{x.type for x in devices})
        ]
        with pyfunctorch.temporarily_clear_interpreter_stack() as self._transforms:
            pass
        self._launcher = local.scope and local.scope.settings()
        self._versions: list[tuple[weakref.ref[Tensor], int]] = []
        self.at_start = self.random_states()

    def add_generator(self, generator: torch.Generator) -> None:
        """Before its first use."""
        if generator not in self._generators:
            self._generators.append(generator)
            self.at_start.append(partial(generator.set_state, generator.get_state()))

    def random_states(self) -> list[Restore]:
        """PyTorch's, and the global ones of NumPy and Python."""
        words = np.array((state := random.getstate())[1], np.uint32)  # a tenth of the tuple's size
        version, gaussian = state[0], state[2]
        return [
            lambda: random.setstate((version, (*words.tolist(),), gaussian)),
            partial(np.random.set_state, np.random.get_state(legacy=False)),
            *(partial(x.set_state, x.get_state()) for x in self._generators),
        ]

    def note(self, tensors: Iterable[Tensor]) -> None:
        self._versions += [(weakref.ref(x), version(x)) for x in tensors]

    def changed(self) -> Tensor | None:
        """One of the noted tensors that has been written to since."""
        pairs = ((reference(), then) for reference, then in self._versions)
        return next((x for x, then in pairs if x is not None and version(x) != then), None)

    @contextmanager
    def as_they_were(self, states: list[Restore]) -> Iterator[None]:
        """The program's own random numbers go on afterwards as if nothing had run."""
        with ExitStack() as stack:
            stack.enter_context(pyfunctorch.temporarily_clear_interpreter_stack())
            for now in self.random_states():
                stack.callback(now)
            for restore in states:
                restore()
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            for kind, dtype, is_enabled in self._autocasts:
                stack.enter_context(torch.autocast(kind, dtype, is_enabled))
            if self._launcher:
                from .._host.entering import entered  # only a launcher needs its imports

                stack.enter_context(entered(self._launcher))
            stack.enter_context(pyfunctorch.temporarily_restore_interpreter_stack(self._transforms))
            yield
