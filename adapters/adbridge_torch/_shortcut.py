"""A small call on the CPU that comes again, as a `Function` that is written for its signature.

No check is repeated here. A guard makes sure that the tensors and PyTorch's state are as they were
when the call passed its checks, and all else takes the usual way. PyTorch's own `TensorGuards`
would be quicker, but they abort on a nested tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

from adbridge import Spec
from adbridge.adapter import (
    Buffers,
    Call,
    Mask,
    RuleCall,
    flat_function,
    is_bfloat16,
    listed,
    numbered,
    pick,
    remember,
)

from ._autograd import PLAIN, dispatch_modes, gradients, in_torch_func, stand_in, torch_ops
from ._donation import LEAST_BYTES
from ._exchange import TORCH_DTYPE

_UNSEEN = object()
Rebind = Callable[[Sequence[Tensor], Mapping[str, Any]], RuleCall]
"""Gives the op's call for these arguments."""
_CONSTANTS = {
    "plain": PLAIN,
    "in_torch_func": in_torch_func,
    "dispatch_modes": dispatch_modes,
    "forward_ad": forward_ad,
    "profiler": profiler,
    "is_jit_tracing": torch._C._is_tracing,
    "is_compiling": torch.compiler.is_dynamo_compiling,
    "is_grad_enabled": torch.is_grad_enabled,
    "empty_like": torch.empty_like,
    "from_numpy": torch.from_numpy,
}
_IS_ORDINARY = "not (in_torch_func() or dispatch_modes() or is_jit_tracing())"
_IS_ORDINARY += " and forward_ad._current_level < 0 and not profiler._is_profiler_enabled"
is_ordinary = flat_function("is_ordinary()", [f"return {_IS_ORDINARY}"], _CONSTANTS)


def shortcut(call: RuleCall, args: Sequence[Tensor]) -> Callable[..., Any] | None:
    """It is made when a signature comes for the second time."""
    if not (PLAIN.issuperset(map(type, args)) and args[0].is_cpu and is_ordinary()):
        return None
    records = torch.is_grad_enabled()
    key = call.rules.revision(), *[(x.shape, x.dtype, records and x.requires_grad) for x in args]
    known: dict[Any, Any] = call.related("shortcuts", dict)
    if key not in known:
        remember(known, key, _UNSEEN)
        return None
    if (found := known.get(key)) is _UNSEEN:
        active = tuple(records and x.requires_grad for x in args)
        found = known[key] = _make(call, [*map(torch_ops.spec, args)], active)
    return found


def varying_shortcut(
    call: RuleCall,
    args: Sequence[Tensor],
    keywords: Mapping[str, Any],
    rebind: Rebind,
    known: dict[Any, Any],
) -> Callable[..., Any] | None:
    """As `shortcut`, for a compiled kernel whose scalars may change from call to call."""
    if not (PLAIN.issuperset(map(type, args)) and args[0].is_cpu and is_ordinary()):
        return None
    active = tuple(torch.is_grad_enabled() and x.requires_grad for x in args)
    key = call.rules.revision(), active, *keywords, *[(x.shape, x.dtype) for x in args]
    if key not in known:
        remember(known, key, {})
        return None
    inputs, made = [*map(torch_ops.spec, args)], known.get(key)
    if made is None or not (varying := call.varying(inputs)):
        return remember(known, key, None)
    if varying.key not in made:
        remember(made, varying.key, _make(call, inputs, active, (frozenset(keywords), rebind)))
    return made.get(varying.key)


class _Alarmed(Exception):
    """A launch with other scalars has to be made again, in the usual way."""


class _Run:
    """The source that runs a call on the tensors x0, x1, ..., and names its results y0, y1, ...
    Machine code gets only their addresses, at0, at1, ..., which the guard leaves."""

    def __init__(
        self, call: Call, inputs: Sequence[Spec], revision: Callable[[], int], varies: bool
    ) -> None:
        """If it `varies`, the guard also leaves the `launch` for the `keywords`."""
        self.varying = call.varying(inputs) if varies else None
        self.specs = specs = call.specs(inputs)
        self.inputs, self.given, self.results = inputs, range(len(inputs)), range(len(specs))
        self.constants = _CONSTANTS | {"revision": revision, "then": revision()}
        self.constants |= numbered("shape", (torch.Size(x.shape) for x in inputs))
        self.constants |= numbered("dtype", (TORCH_DTYPE[x.dtype] for x in inputs))
        self.lines: list[str] = []
        """Empty if there is no quicker way than the usual one."""
        self.is_native = False
        if not all(0 < x.size * x.dtype.itemsize < LEAST_BYTES for x in (*inputs, *specs)):
            return
        likes = [torch.empty(y.shape, dtype=TORCH_DTYPE[y.dtype], device="cpu") for y in specs]
        results = listed("y{0}", self.results)
        if varies and not self.varying:
            return
        if native := call.native(inputs):
            self.is_native = True
            self.constants |= numbered("like", likes) | {"launch": native.by_addresses}
            self.constants |= {"vary": self.varying, "Alarmed": _Alarmed}
            addresses = listed("at{0}", self.given) + listed("y{0}.data_ptr()", self.results)
            self.lines = [
                *(f"y{i} = empty_like(like{i})" for i in self.results),
                f"if not launch({addresses}): raise Alarmed" if varies else f"launch({addresses})",
            ]
        elif not any(is_bfloat16(x.dtype) for x in (*inputs, *specs)):
            buffers = Buffers(lambda i, _: torch.empty_like(likes[i]).numpy(), adopts=True)
            self.constants |= {"run": (run := call.runner(inputs)), "buffers": buffers}
            self.lines = [
                f"{results} = run([{listed('x{0}.numpy()', self.given)}], buffers)",
                *(f"y{i} = from_numpy(y{i})" for i in self.results),
            ] * bool(run)

    def guard(self, more: str, otherwise: str) -> Iterator[str]:
        """Sparse, nested, batched and zero tensors have no address."""
        tests = [_IS_ORDINARY, "revision() == then", more]
        for i, x in enumerate(self.inputs):
            tests += [f"type(x{i}) in plain and x{i}.dtype is dtype{i} and x{i}.shape == shape{i}"]
            tests += [f"x{i}.is_cpu and not x{i}.is_neg() and (at{i} := x{i}.data_ptr())"]
            tests += [f"not x{i}.is_conj()"] * (x.dtype.kind == "c")
            tests += [f"not at{i} % {x.dtype.itemsize} and x{i}.is_contiguous()"] * self.is_native
        tests += ["(launch := vary(keywords))"] * bool(self.varying)
        yield from ("try:", f"    fits = {' and '.join(tests)}")
        yield from ("except (RuntimeError, AttributeError):", "    fits = False")
        yield f"if not fits: return {otherwise}"


def _make(
    call: RuleCall,
    inputs: Sequence[Spec],
    active: Mask,
    keywords: tuple[frozenset[str], Rebind] | None = None,
) -> Callable[..., Any] | None:
    """`keywords` has their names, if their values may change."""
    if any(active) and not all(call.keeps()[0]):
        return None  # making its shape tokens takes longer than all that could be saved
    if any(active) and (saving := call.saving(inputs)) is not call:
        assert isinstance(saving, RuleCall)
        return None if keywords else _make(saving, inputs, active)
    if not (run := _Run(call, inputs, call.rules.revision, bool(keywords))).lines:
        return None
    args, outputs = listed("x{0}", run.given), listed("y{0}", range(call.layout.outputs))
    results = listed("y{0}", run.results) if len(run.results) > 1 else "y0"
    if any(active):
        flags = f"({listed('x{0}.requires_grad', run.given)}) == {active}"
        more, lines = (
            f"is_grad_enabled() and {flags}",
            [f"{results} = apply({args}{'launch, keywords' * bool(keywords)})"],
        )
        # `Function.apply` only adds tests for `torch.func`, which the guard has made.
        function = _function(call, run, active, results, keywords and keywords[1])
        run.constants["apply"] = super(torch.autograd.Function, function).apply
    else:
        any_flag = " or ".join(f"x{i}.requires_grad" for i in run.given)
        more, lines = f"not (is_grad_enabled() and ({any_flag}))", run.lines
    if keywords:
        run.constants["names"], more = keywords[0], f"{more} and keywords.keys() == names"
        lines = _unless_alarmed(lines, "None")
    lines = [
        f"if len(args) != {len(inputs)}: return None",
        f"{args} = args",
        *run.guard(more, "None"),
        *lines,
        f"return {outputs if call.layout.out_is_tuple else 'y0'}",
    ]
    return flat_function(f"shortcut(args{', keywords' * bool(keywords)})", lines, run.constants)


def _unless_alarmed(lines: Sequence[str], otherwise: str) -> list[str]:
    return ["try:", *(f"    {line}" for line in lines), f"except Alarmed: return {otherwise}"]


def _function(call: RuleCall, run: _Run, active: Mask, results: str, rebind: Rebind | None) -> Any:
    kept, args = call.keeps(), listed("x{0}", run.given)
    forgetful, unread = call.forgetting(run.inputs, active)
    record = "".join(f"{'zeros' if is_unread else 'x'}{i}, " for i, is_unread in enumerate(unread))
    for i in pick(run.given, unread):
        run.constants[f"zeros{i}"] = stand_in(run.inputs[i], torch.device("cpu"))
    fixed = listed("y{0}", (i for i in run.results if not call.differentiable[i]))
    lines = [
        *(f"at{i} = x{i}.data_ptr()" for i in run.given if run.is_native),
        *run.lines,
        *["ctx.keywords = keywords"] * bool(rebind),
        "ctx.set_materialize_grads(False)",
        *[f"ctx.mark_non_differentiable({fixed})"] * bool(fixed),
        f"ctx.save_for_backward({record}{listed('y{0}', pick(run.results, kept[1]))})",
        f"return {results}",
    ]

    def usually(ctx: Any, saved: Sequence[Tensor], *cotangents: Tensor | None) -> Any:
        forgetful.require_record()
        if not rebind:
            return gradients(call, kept, saved, active, cotangents)
        own = rebind(saved[: len(active)], ctx.keywords)
        return *gradients(own, kept, saved, active, cotangents), None, None

    def first_backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        """Until now, nobody has asked for a pullback to exist."""
        found = usually(ctx, ctx.saved_tensors, *cotangents)
        if is_ordinary() and not torch.compiler.is_dynamo_compiling():
            # What the engine calls. PyTorch's own looks `backward` up first, on every call.
            type(ctx).apply = _backward(call, run, kept, active, usually)
        return found

    forward = flat_function(
        f"forward(ctx, {args}{'launch, keywords' * bool(rebind)})", lines, run.constants
    )
    methods = {
        "forward": staticmethod(forward),
        "backward": staticmethod(first_backward),
        "__module__": __name__,
    }
    function: Any = type(call.op.name, (torch.autograd.Function,), methods)
    return function


def _backward(
    call: RuleCall, forward: _Run, kept: tuple[Mask, Mask], active: Mask, usually: Any
) -> Callable[..., Any]:
    """For a cotangent on every result that has a derivative."""
    seeded, saved = call.differentiable, [*forward.inputs, *pick(forward.specs, kept[1])]
    derivative = call.derivative("pullback", *kept, seeded, active)
    given, varies = [*saved, *pick(forward.specs, seeded)], bool(forward.varying)
    run = _Run(derivative, given, call.rules.revision, varies)
    cotangents, numbers = listed("g{0}", forward.results), iter(run.results)
    otherwise = f"usually(ctx, saved, {cotangents})"
    lines = ["saved = ctx.saved_tensors", *["keywords = ctx.keywords"] * varies]
    if run.lines:
        lines += [f"{listed('x{0}', range(len(saved)))} = saved"]
        for at, i in enumerate(pick(forward.results, seeded), len(saved)):
            lines += [f"x{at} = g{i}"]
        lines += run.guard("not (is_grad_enabled() or is_compiling())", otherwise)
        wanted = (f"y{next(numbers)}" if x else "None" for x in derivative.activity.wanted)
        lines += _unless_alarmed(run.lines, otherwise) if varies else run.lines
        lines += [f"return {', '.join([*wanted, *['None'] * 2 * varies])}"]
    lines += [f"return {otherwise}"]
    return flat_function(
        f"backward(ctx, {cotangents})", lines, run.constants | {"usually": usually}
    )
