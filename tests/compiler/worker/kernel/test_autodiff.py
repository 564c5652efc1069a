"""Linearise, transpose and partial evaluation, from IR to IR."""

import numpy as np
import pytest

from adbridge.compiler._worker.autodiff.linearise import linearise
from adbridge.compiler._worker.autodiff.residuals import supply_residuals
from adbridge.compiler._worker.autodiff.transpose import transpose
from adbridge.compiler._worker.ir.types import size_of
from adbridge.compiler._worker.kernel.induction import count_iterations
from adbridge.compiler._worker.kernel.nodes import Loop, walk
from adbridge.compiler._worker.kernel.simplify import remove_dead_code
from adbridge.compiler._worker.kernel.text import parsed
from adbridge.compiler._worker.kernel.verify import verify
from frameworks import assert_close
from ir_threads import execute, thread_of

X = np.array([0.9, 0.3, 1.2, 0.1, 0.7, 1.1, 0.4, 0.8, 0.6, 1.3, 0.2, 0.5] * 2) + np.arange(24) / 99


def over_x(step, start="1.0", head=" count 24", tail=""):
    """A loop in which `step` makes %next from %a and the element %v."""
    return parsed(f"""kernel %x, %y {{
        loop %i{head} {{
          carry %a = double {start}, %next
          %at = getelementptr double, ptr %x, i64 %i
          %v = load double, ptr %at
          {step}
        }}{tail}
        result %last = double %next
        store double %last, ptr %y
    }}""")


def reversed_(kernel):
    linear = linearise(kernel, ["%x", "%y"], {}, size_of)
    remove_dead_code(kernel)
    count_iterations(kernel)
    supply_residuals(kernel, *transpose(kernel, linear), ["%x"], size_of)
    verify(kernel)
    return kernel


def gradient(kernel):
    execute(thread_of(kernel), X, np.zeros(1), found := np.zeros_like(X), seed := np.ones(1))
    assert seed[0] == 0
    return found


def taped(kernel):
    """The values that the forward sweep stores, but for its result."""
    return [x.stored.name for x in kernel if x.opcode == "store" and x.address != "%y"]


def call(name, *operands):
    return f"call double @adbridge_{name}_f64({', '.join(f'double {x}' for x in operands)})"


PRODUCT = f"%next = {call('mul', '%a', '%v')}"


def test_the_tangents_code_is_linear():
    kernel = over_x(f"%s = {call('sin', '%v')}\n%next = {call('mul', '%a', '%s')}")
    linear = linearise(kernel, ["%x", "%y"], {}, size_of)
    assert {x.callee or x.opcode for x in linear} == {
        *("load", "store", "phi", "fadd", "adbridge_product_f64")
    }
    tangents = {x.name for x in linear}
    assert all(tangents.isdisjoint(x.uses) for x in kernel if x not in linear)
    execute(thread_of(kernel), X, np.zeros(1), np.ones(24), found := np.zeros(1))
    assert_close(found[0], np.sin(X).prod() * (1 / np.tan(X)).sum())


def test_a_sum_saves_nothing():
    kernel = reversed_(over_x(f"%s = {call('sin', '%v')}\n%next = fadd double %a, %s"))
    assert taped(kernel) == []
    assert_close(gradient(kernel), np.cos(X))


def test_a_recurrence_saves_its_state_alone():
    kernel = reversed_(over_x(PRODUCT))
    assert taped(kernel) == ["%a"]
    assert_close(gradient(kernel), X.prod() / X)


def test_one_sum_is_saved_for_two_values_that_it_needs():
    text = """kernel %x, %y {
        loop %i count 2 {
          carry %a = double 1.0, %s
          carry %b = double 2.0, %a
          %v = load double, ptr %x
          %t = fadd double %a, %b
          %u = fadd double %t, %v
          %s = call double @adbridge_sin_f64(double %u)
        }
        result %last = double %s
        store double %last, ptr %y
    }"""
    kernel, first = reversed_(parsed(text)), 3 + X[0]
    assert len(taped(kernel)) == 1
    assert_close(gradient(kernel)[0], np.cos(np.sin(first) + 1 + X[0]) * (np.cos(first) + 1))


@pytest.mark.parametrize("count", [1, 8, 9, 17, 24])
def test_a_loop_that_ends_by_its_data_grows_its_tape(count):
    test = f"\n%more = fcmp one double %v, 0x{X[count - 1 : count].astype('>d').tobytes().hex()}"
    kernel = reversed_(over_x(PRODUCT + test, head="", tail=" while %more"))
    assert_close(gradient(kernel), X[:count].prod() / X * (np.arange(24) < count))


@pytest.mark.parametrize(("start", "expected"), [("100.0", np.eye(24)[3]), ("0.0", np.zeros(24))])
def test_a_running_minimum_reverses_one_iteration(start, expected):
    step = f"""%d = {call("mul", "%v", "%v")}
        %is_less = fcmp olt double %d, %a
        %next = select i1 %is_less, double %d, double %a"""
    kernel = reversed_(over_x(step, start))
    assert taped(kernel) == []
    assert [x.again for x in walk(kernel.body) if isinstance(x, Loop) and x.is_reversed] == [
        "false"
    ]
    assert_close(gradient(kernel), 2 * X * expected)


def test_counted_loops_share_one_tape():
    inner = f"""loop %j count 2 {{
        carry %b = double %a, %c
        %c = {call("mul", "%b", "%v")}
    }}
    result %next = double %c"""
    kernel = reversed_(over_x(inner))
    assert [x.callee for x in kernel.body if getattr(x, "callee", "") == "malloc"] == ["malloc"]
    assert taped(kernel) == ["%b"]
    assert_close(gradient(kernel), 2 * X.prod() ** 2 / X)


def test_what_is_overwritten_is_saved():
    step = f"""%old = load double, ptr %y
        %sum = fadd double %old, 1.0
        %next = {call("mul", "%sum", "%v")}
        store double %next, ptr %y"""
    kernel, found = reversed_(over_x(step, head=" count 2")), np.zeros_like(X)
    execute(thread_of(kernel), X, np.zeros(1), found, np.ones(1))
    assert len(taped(kernel)) == 1
    assert_close(found[:3], [X[1], X[0] + 1, 0])
