"""The checks, in the order that gives the most telling failure first."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from .._base.errors import ArgumentError, NoRuleError
from .._base.memory import namespace, on_device_of
from .._base.spec import Array, Spec
from .._calls.results import Buffers
from .._frameworks.convert import convert
from .._frameworks.engine import HostFunction, host_function_of
from .._ops.op import Op, bind, definition_of
from ._differences import Differences, flat
from ._places import Place, places
from ._reference import Reference
from ._subject import Report, Subject, Tolerance, noise, output_names, wide


def check_op(op: Any, /, *args: Any, **static: Any) -> None:
    """Raise `AssertionError` unless the op is right, for this call, wherever it can run here.

    `reference=` is a function that the op must equal, derivatives and all. `rtol=` and `atol=`
    replace the allowance for rounding. An op that has a keyword of such a name gets it instead.

    For a function from `adbridge_torch.launcher`, its own backward must equal the derived one.
    """
    if not (host := host_function_of(op)) and not isinstance(op, Op):
        raise ArgumentError(f"check_op takes an op or a launcher, not {op!r}.")
    names = {"rtol", "atol"}
    if not host:
        names = {*names, "reference"} - definition_of(op).signature.static.keys()
    own = {name: static.pop(name, None) for name in names}
    if not callable(function := own.get("reference")) and function is not None:
        raise ArgumentError(f"check_op: 'reference' is {function!r}. Pass a function like the op.")
    for name in names - {"reference"}:
        if own[name] is not None and not (isinstance(own[name], Real) and own[name] >= 0):
            raise ArgumentError(f"check_op: {name}={own[name]!r}. Give a number of 0 or more.")
    tolerance = Tolerance(own.get("rtol"), own.get("atol"))
    if host:
        return _check_own_backward(host, args, static, tolerance)
    subject, checked = Subject.of(op, args, static, tolerance), False
    model = None
    if function is not None:
        model = Reference(Subject.of(op, args, static, tolerance, function), (args, static))
    reference: _Trial | None = None
    with subject.step("its accesses are in bounds, and free of races", "the kernel"):
        _, call, arrays = bind(op, args, static)
        definition_of(op).implementation.check_kernel(call, arrays)
    for place in places(op.devices):
        with place.harness.context():
            if place.is_tape:
                _check_written(op, subject, place, args, static)
                trial = _check_rules(subject, place, order=1, model=model)
                reference = reference or trial
            assert reference is not None
            _check_agreement(subject, place, reference)
        checked = True
    if not checked:
        raise AssertionError(f"{op.name}: it runs only on {op.devices}, and there is none here.")
    return None


def _check_own_backward(host: HostFunction, args: Any, static: Any, tolerance: Tolerance) -> None:
    hint = "The expected value is derived from the forward."
    for check, name, found, expected in host.compare_backwards(args, static):
        report = Report(f"{host.name}: check '{check}' failed", tolerance)
        report.same([name], [found], [expected], hint * ("backward" in check))


@dataclasses.dataclass
class _Trial:
    """Seeds, and what the rules gave for them. `None` is a rule that the op does not have."""

    outputs: list[Array]
    cotangents: list[Array]
    tangents: list[Array]
    grads: list[Array] | None = None
    pushed: list[Array] | None = None


def _host(arrays: Sequence[Array]) -> list[Array]:
    return convert(list(arrays), "numpy", copy=True)


def _check_written(op: Op, subject: Subject, place: Place, args: Any, static: Any) -> None:
    """With zeroed=False, results must not depend on what their buffers held."""
    with subject.step("every output element is written", str(place)) as report:
        _, call, arrays = bind(op, args, static)

        def run(fill: int) -> list[Array]:
            inputs = place.put(convert(list(arrays), "numpy"))

            def allocate(_: int, spec: Spec) -> Array:
                return namespace(inputs[0]).full(spec.shape, fill, spec.dtype)

            with on_device_of(inputs[0]):
                return call.run(inputs, Buffers(allocate))

        if not op.zeroed:
            report.same(call.result_names, run(0), run(97), "Write it, or leave zeroed=True.")


def _derivatives(
    subject: Subject,
    place: Place,
    trial: _Trial,
    inputs: Sequence[Array],
    only: Sequence[int] | None = None,
) -> tuple[Callable[[], list[Array]], ...]:
    varying = subject.varying if only is None else only
    f, floats = subject.of_floats(inputs, varying), [inputs[i] for i in varying]
    tangents = place.put([trial.tangents[subject.varying.index(i)] for i in varying])
    return (
        lambda: _host(place.engine.vjp(f, floats, place.put(trial.cotangents))),
        lambda: _host(place.engine.jvp(f, floats, tangents)),
    )


def _if_ruled(attempt: Callable[[], list[Array]]) -> list[Array] | None:
    try:
        return attempt()
    except NoRuleError:
        return None


def _check_rules(
    subject: Subject, place: Place, order: int, model: Reference | None = None
) -> _Trial:
    rng, where = np.random.default_rng(order), str(place)
    inputs, varied = place.put(subject.inputs), [subject.names[i] for i in subject.varying]
    with subject.step("the forward runs, and leaves its inputs unchanged", where) as report:
        outputs = _host(subject.function(*inputs))
        report.same(subject.names, inputs, subject.inputs, "Work on a copy.", exact=True)
    with subject.step("a repeated call gives the same", where) as report:
        report.same(output_names(outputs), subject.function(*inputs), outputs, "It keeps state.")
    floats = [y for y in outputs if y.dtype.kind not in "biu"]
    trial = _Trial(
        outputs,
        [noise(y, rng) for y in floats],
        [noise(subject.inputs[i], rng) for i in subject.varying],
    )
    if model:
        with subject.step("the value matches the reference", where) as report:
            model.check_values(report, outputs)
    if not (floats and subject.varying):
        return trial
    with subject.step("the rules run, and leave their arguments unchanged", where) as report:
        f, primals = (
            subject.of_floats(inputs, subject.varying),
            [inputs[i] for i in subject.varying],
        )
        cotangents, tangents = place.put(trial.cotangents), place.put(trial.tangents)
        trial.grads = _if_ruled(lambda: _host(place.engine.vjp(f, primals, cotangents)))
        trial.pushed = _if_ruled(lambda: _host(place.engine.jvp(f, primals, tangents)))
        names = [
            *subject.names,
            *(f"{n}.grad" for n in output_names(floats)),
            *(f"{n}.tangent" for n in varied),
        ]
        hint = "Work on a copy, or say consumes=True."
        report.same(
            names,
            inputs + cotangents + tangents,
            subject.inputs + trial.cotangents + trial.tangents,
            hint,
            exact=True,
        )
        if order == 1 and trial.grads is None and trial.pushed is None:
            place.engine.vjp(f, primals, cotangents)  # for its message
    if order == 1:
        _check_finite(subject, place, trial, floats)
    if model:
        with subject.step("the derivatives match the reference", where) as report:
            model.check_derivatives(
                report, trial.cotangents, trial.grads, trial.tangents, trial.pushed
            )
    elif trial.grads is not None or trial.pushed is not None:
        _check_differences(subject, place, trial, Differences(subject, place.put, rng))
    for mode in ("vjp", "jvp") if order == 1 else ():
        if (trial.grads if mode == "vjp" else trial.pushed) is not None:
            _check_rules(_derivative_of(subject, place, trial, mode), place, order=2)
    return trial


def _check_finite(subject: Subject, place: Place, trial: _Trial, values: Sequence[Array]) -> None:
    """Finite differences say nothing at the edge of a function's domain, where this goes wrong."""
    hint = "It is not finite: look for 0 * inf or 0 / 0, or move the sample off a vertical slope."
    finite = [np.isfinite(wide(y)) for y in values]
    found: list[tuple[str, Array, Any]] = []
    if trial.grads is not None and all(mask.all() for mask in finite):
        found += [
            (subject.names[i], g, True) for i, g in zip(subject.varying, trial.grads, strict=True)
        ]
    if trial.pushed is not None:
        found += zip(
            (f"{n}.tangent" for n in output_names(values)), trial.pushed, finite, strict=True
        )
    with subject.step("a derivative is finite where the value is", str(place)) as report:
        for name, derivative, wanted in found:
            if len(bad := np.argwhere(np.atleast_1d(wanted & ~np.isfinite(wide(derivative))))):
                index = tuple(map(int, bad[0]))[: derivative.ndim]
                raise AssertionError(
                    f"{report.head}, for '{name}' at index {index}: got {derivative[index]}. {hint}"
                )


def _check_differences(
    subject: Subject, place: Place, trial: _Trial, differences: Differences
) -> None:
    inputs, where, parts = place.put(subject.inputs), str(place), []
    for k, i in enumerate(subject.varying):
        pull, push = _derivatives(subject, place, trial, inputs, only=[i])
        if trial.grads is not None:
            with subject.step("the pullback matches finite differences", where) as report:
                differences.check_pullback(report, i, trial.grads[k], trial.cotangents)
            with subject.step("the pullback is the same for one active input", where) as report:
                report.same(
                    [subject.names[i]], pull(), [trial.grads[k]], "Check its use of .active."
                )
        if trial.pushed is not None:
            with subject.step("the pushforward matches finite differences", where) as report:
                differences.check_pushforward(report, i, trial.tangents[k], pushed := push())
        if trial.grads is not None and trial.pushed is not None:
            with subject.step("the pullback and pushforward are adjoint", where) as report:
                pairs = (
                    (flat(trial.cotangents), flat(pushed)),
                    (flat(trial.grads[k : k + 1]), flat(trial.tangents[k : k + 1])),
                )
                size = sum(abs(a) @ abs(b) for a, b in pairs) + _floor(trial)
                left, right = (np.asarray(np.vdot(a, b).real) for a, b in pairs)
                report.within(subject.names[i], left, right, differences.coarse**0.6 * size)
                parts.append(pushed)
    if len(parts) > 1 and trial.pushed is not None:
        with subject.step("the pushforward is the sum of those for each input", where) as report:
            total, size = (sum(f(flat(part)) for part in parts) for f in (np.asarray, abs))
            slack = differences.coarse**0.6 * np.nan_to_num(size, posinf=0).max(initial=0)
            report.within("all inputs", flat(trial.pushed), np.asarray(total), slack)


def _floor(trial: _Trial) -> float:
    """One input's derivative may be nothing but the rounding of terms as large as the others'."""
    return 0.01 * float(np.nan_to_num(abs(flat(trial.grads or [])), posinf=0).sum())


def _derivative_of(subject: Subject, place: Place, trial: _Trial, mode: str) -> Subject:
    """A first derivative as a function of inputs and seeds, so that the same checks apply to it."""
    count, seeds = len(subject.inputs), trial.cotangents if mode == "vjp" else trial.tangents

    def function(*args: Array) -> list[Array]:
        f = subject.of_floats(args[:count], subject.varying)
        return list(
            getattr(place.engine, mode)(f, [args[i] for i in subject.varying], list(args[count:]))
        )

    names = subject.names + [f"seed {i}" for i in range(len(seeds))]
    varying = [*subject.varying, *range(count, len(names))]
    title, inputs = f"{subject.title}.{mode}_op", subject.inputs + seeds
    return Subject(title, function, inputs, names, varying, subject.tolerance)


def _check_agreement(subject: Subject, place: Place, trial: _Trial) -> None:
    names, varied = output_names(trial.outputs), [subject.names[i] for i in subject.varying]
    harness, inputs = place.harness, place.put(subject.inputs)
    runs = [("values and derivatives agree", subject, inputs, True)]
    if harness.strided:
        strided = [harness.strided(x) if x.ndim else x for x in inputs]
        runs.append(("non-contiguous inputs give the same", subject, strided, True))
    for label, transform in {**harness.transforms, **harness.value_transforms}.items():
        variant = dataclasses.replace(subject, function=transform(subject.function))
        runs.append((f"it runs under {label}", variant, inputs, label in harness.transforms))
    for check, variant, inputs, differentiable in runs:
        with subject.step(check, str(place)) as report:
            hint = "With strides='any', a kernel must follow the strides." * ("contiguous" in check)
            report.same(names, variant.function(*inputs), trial.outputs, hint)
            if not differentiable:
                continue
            pull, push = _derivatives(variant, place, trial, inputs)
            if trial.grads is not None:
                report.same(varied, pull(), trial.grads, hint)
            if trial.pushed is not None:
                report.same(output_names(trial.pushed), push(), trial.pushed, hint)
    if harness.vmap is not None:
        with subject.step("vmap equals a loop", str(place)) as report:
            _check_vmap(subject, place, trial, report)


def _check_vmap(subject: Subject, place: Place, trial: _Trial, report: Any) -> None:
    assert place.harness.vmap is not None
    count = len(subject.inputs)

    def both(*args: Array) -> list[Array]:
        results = list(subject.function(*args[:count]))
        if trial.grads is None:
            return results
        f, floats = (
            subject.of_floats(args[:count], subject.varying),
            [args[i] for i in subject.varying],
        )
        return [*results, *place.engine.vjp(f, floats, list(args[count:]))]

    first = subject.inputs + trial.cotangents
    varying = [*subject.varying, *range(count, len(first))]
    second = [
        np.asarray(wide(x) * 0.9375).astype(x.dtype) if i in varying else x
        for i, x in enumerate(first)
    ]
    looped = [_host(both(*place.put(example))) for example in (first, second)]
    found = place.harness.vmap(both)(
        *place.put([np.stack(pair) for pair in zip(first, second, strict=True)])
    )
    names = output_names(trial.outputs) + [f"{subject.names[i]}.grad" for i in subject.varying]
    hint = "Are its rows really independent, as batched= or its batching rule promises?"
    report.same(
        names[: len(found)], found, [np.stack(pair) for pair in zip(*looped, strict=True)], hint
    )
