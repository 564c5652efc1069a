"""`launcher`: unedited Python that launches kernels."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from adbridge import ArgumentError, convert
from adbridge.adapter import Comparison, flatten, map_leaves

from ._extensions.loading import load_extension, load_inline
from ._host.entering import PATCHES, device_for, entered
from ._host.scope import Scope, local, overlay
from ._host.unsound import floats_in

PATCHES["torch.utils.cpp_extension"] = overlay(
    {"load": load_extension, "load_inline": load_inline}, lambda: local.scope is not None
)


def launcher(
    function: Any,
    *,
    backward: str = "own",
    checked: bool | None = None,
    samples: Callable[[], Iterable[Any]] | None = None,
) -> Any:
    """`function`, whose Triton kernels, CuPy `RawKernel`s and loaded extensions run on the inputs'
    device, with every derivative. A Module gives a Module. See docs/launchers.md.

    With `backward="derived"`, its `autograd.Function`s have their forward differentiated.
    """
    if backward not in ("own", "derived"):
        raise ArgumentError(
            f"adbridge_torch.launcher: backward= is 'own' or 'derived', not {backward!r}."
        )
    if checked not in (None, True, False):
        raise ArgumentError(
            f"adbridge_torch.launcher: checked= is None, True or False, not {checked!r}."
        )
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        function = function.apply
    if not callable(function):
        raise ArgumentError(
            f"adbridge_torch.launcher takes a function or a Module, not {function!r}."
        )
    if not isinstance(function, Module):
        return Launcher(function, backward == "derived", checked, samples)
    forward = Launcher(function.forward, backward == "derived", checked, samples)
    members = {
        "forward": property(lambda _: forward),
        "__reduce_ex__": lambda *_: forward.made_again(function),
    }
    module: Module = object.__new__(type(type(function).__name__, (type(function),), members))
    object.__setattr__(module, "__dict__", vars(function))  # so `eval` or `to` on either is on both
    return module


class Launcher:
    def __init__(
        self,
        function: Callable[..., Any],
        derives: bool,
        checked: bool | None,
        samples: Callable[[], Iterable[Any]] | None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.derives, self.checked, self.samples = (
            function,
            derives,
            checked,
            samples,
        )
        owner = getattr(function, "__self__", function)
        self.name = getattr(owner, "__name__", type(owner).__name__)

    def __repr__(self) -> str:
        return f"<adbridge launcher of {self.name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A pickle names no private path. One from a decorator goes by its own name."""
        name = getattr(self, "__qualname__", "")
        is_named = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_named else self.made_again(self.function)

    def made_again(self, function: Any) -> tuple[Any, ...]:
        backward = "derived" if self.derives else "own"
        options: dict[str, Any] = {"checked": self.checked, "samples": self.samples}
        return functools.partial(launcher, backward=backward, **options), (function,)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it stays outside the graph
            return torch.compiler.disable(self._run)(self.derives, args, keywords)[0]
        return self._run(self.derives, args, keywords)[0]

    def _run(
        self,
        derives: bool,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        keeps_strides: bool = False,
    ) -> tuple[Any, Scope]:
        outer = local.scope
        leaves = flatten((tuple(args), dict(keywords)))[0]
        settings = Scope(device_for(leaves), derives, self.checked, leaves, keeps_strides)
        if outer and outer.in_derived_forward:  # nothing else would give this part a derivative
            settings.in_derived_forward = outer.in_derived_forward
        with entered(settings) as scope:
            return self.function(*args, **keywords), scope

    def compare_backwards(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Iterator[Comparison]:
        """For `check_op`. It takes the gradients by the tensors that require one; if none does, by
        all floats for which the code's own backward gives one."""
        given = map_leaves(
            lambda x, _: convert(x, "torch", copy=True) if isinstance(x, np.ndarray) else x,
            (tuple(args), dict(keywords)),
        )
        leaves, structure = flatten(given)
        floats = {
            id(x): _name(self.function, len(args), path)
            for x, path in zip(leaves, structure.paths, strict=True)
            if floats_in([x])
        }
        is_chosen = any(x.requires_grad for x in floats_in(leaves))
        inputs = {
            floats[id(x)]: x.detach().requires_grad_()
            for x in floats_in(leaves)
            if x.requires_grad or not is_chosen
        }
        owner = getattr(self.function, "__self__", None)
        named = owner.named_parameters() if isinstance(owner, Module) else ()
        wanted = inputs | {name: x for name, x in named if x.requires_grad}

        def run(
            derives: bool, has_gaps: bool = False
        ) -> tuple[list[Tensor], Sequence[Tensor | None]]:
            fresh = (
                inputs.get(floats.get(id(x), ""), x).clone() if isinstance(x, Tensor) else x
                for x in leaves
            )
            with torch.random.fork_rng([]), torch.enable_grad():
                given_args, given_keywords = structure.unflatten(fresh)
                results, scope = self._run(derives, given_args, given_keywords, has_gaps)
                outputs = floats_in(flatten(results)[0])
                if not scope.functions or not any(y.requires_grad for y in outputs):
                    raise ArgumentError(
                        f"check_op: {self.name} applies no autograd.Function to a float, so it has "
                        "no backward of its own to compare. Check adbridge.from_torch of it."
                    )
                values, seeds = (
                    [y.detach().clone() for y in outputs],
                    torch.Generator().manual_seed(0),
                )
                cotangents = [torch.randn(y.shape, generator=seeds).to(y) for y in outputs]
                if has_gaps:
                    cotangents = [torch.stack([g, -g], -1)[..., 0] for g in cotangents]
                if not seeded:
                    seeded.extend(y.requires_grad for y in outputs)
                pairs = [
                    (y, g)
                    for y, g, on in zip(outputs, cotangents, seeded, strict=True)
                    if on and y.requires_grad
                ]
                ys, gs = zip(*pairs, strict=True)
                return values, torch.autograd.grad(ys, [*wanted.values()], gs, allow_unused=True)

        seeded: list[bool] = []
        (values, own), (again, derived) = run(False), run(True)
        for at, pair in enumerate(zip(values, again, strict=True)):
            yield Comparison("a repeated call gives the same", f"out[{at}]", *pair)
        checks = {"its own backward matches the derived one": own}
        # Outside a launcher it gets such cotangents. To refuse one is no wrong gradient.
        with suppress(AssertionError, RuntimeError, ValueError):
            _, strided = run(False, has_gaps=True)
            checks["its own backward takes a cotangent that is not contiguous"] = strided
        for check, grads in checks.items():
            for (name, x), *both in zip(wanted.items(), grads, derived, strict=True):
                if both[0] is not None or is_chosen:
                    found, expected = (torch.zeros_like(x) if g is None else g for g in both)
                    yield Comparison(check, name, found.detach(), expected.detach())


def _name(function: Callable[..., Any], count: int, path: str) -> str:
    """Of a leaf of `(args, keywords)`."""
    index, _, rest = path[4:].partition("]")
    if path.startswith("[1]"):
        return index.strip("'") + rest
    owner: Any = getattr(function, "__self__", None)
    is_function = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    try:
        signature = inspect.signature(owner.forward if is_function else function)
    except ValueError:  # as for an extension's function
        signature = inspect.Signature()
    parameters = signature.parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = names[is_function and names[:1] in (["ctx"], ["self"]) :]
    return (names[int(index)] if int(index) < len(names) else f"args[{index}]") + rest
