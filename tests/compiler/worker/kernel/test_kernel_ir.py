"""The kernel IR: its text, its verifier, structurising, and trip counts."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adbridge.compiler._worker.kernel import simplify
from adbridge.compiler._worker.kernel.induction import count_iterations
from adbridge.compiler._worker.kernel.lower import lower
from adbridge.compiler._worker.kernel.nodes import If, Loop, walk
from adbridge.compiler._worker.kernel.structurise import structurise
from adbridge.compiler._worker.kernel.text import parsed, printed
from adbridge.compiler._worker.kernel.verify import InvalidKernel, verify
from adbridge.compiler._worker.legalise import control
from ir_threads import execute, thread_after, thread_of

SUM = """kernel %x, %y {
  loop %i count 3 {
    carry %sum = float 0.0, %next
    %at = getelementptr float, ptr %x, i64 %i
    %term = load float, ptr %at
    %next = fadd float %sum, %term
  }
  result %total = float %next
  %is_large = fcmp ogt float %total, 5.0
  if %is_large {
    %half = fmul float %total, 0.5
  } else {
  }
  result %chosen = float %half, %total
  store float %chosen, ptr %y
}
"""


def test_text_is_read_printed_and_run():
    assert printed(parsed(SUM)) == SUM
    for x, expected in ([1, 2, 4], 3.5), ([1, 2, 1], 4):
        execute(thread_of(parsed(SUM)), np.float32(x), y := np.float32([0]))
        assert y[0] == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("store float %chosen", "store float %half", "%half is used as float, but is not visible"),
        ("float %half, %total", "float %total, %half", "%half .* not visible"),
        ("if %is_large", "if %total", "%total is used as i1, but is float"),
        ("%half =", "%term =", "%term is defined twice"),
        (" count 3", "", "needs a count"),
        ("store float %chosen, ptr %y", "ret void", "LLVM's 'ret'"),
    ],
)
def test_the_verifier_names_the_fault(old, new, message):
    with pytest.raises(InvalidKernel, match=message):
        verify(parsed(SUM.replace(old, new)))


def test_a_loop_whose_result_is_not_used_goes():
    simplify.remove_dead_code(kernel := parsed(SUM.replace("float %chosen,", "float 1.0,")))
    assert [*map(str, kernel.body)] == ["store float 1.0, ptr %y"]


def test_branches_on_one_condition_are_fused():
    again = "if %is_large {\nstore float %chosen, ptr %y\n} else {\n}"
    simplify.fuse_branches(
        (kernel := parsed(SUM.replace("store float %chosen, ptr %y", again))).body
    )
    (branch,) = (node for node in kernel.body if isinstance(node, If))
    assert str(branch.then[-1]) == "store float %half, ptr %y"


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), min_size=1, max_size=7))
def test_any_graph_of_jumps_keeps_its_meaning_and_its_size(jumps):
    """Each block mixes its number into a hash, whose bits choose the next. A jump back counts
    against a limit, so all loops end."""
    last, lines = len(jumps), ["%hash = alloca i32"]
    lines += ["%seed = load i32, ptr %x", "store i32 %seed, ptr %hash"]
    for n, targets in enumerate(jumps):
        one, other = (min(target, last) for target in targets)
        lines += f"""{"br label %b0" * (not n)}
            b{n}:
            %old{n} = load i32, ptr %hash
            %mixed{n} = mul i32 %old{n}, 31
            %new{n} = add i32 %mixed{n}, {n + 1}
            store i32 %new{n}, ptr %hash
            %taken{n} = atomicrmw add ptr %y, i32 1 monotonic
            %over{n} = icmp ugt i32 %taken{n}, 20
            br i1 %over{n}, label %b{last}, label %choose{n}
            choose{n}:
            %bits{n} = and i32 %new{n}, 6
            %side{n} = icmp eq i32 %bits{n}, 2
            br i1 %side{n}, label %b{one}, label %b{other}""".split("\n")
    lines += [f"b{last}:", "%found = load i32, ptr %hash", "store i32 %found, ptr %x"]

    def through_the_kernel_ir(thread):
        thread.optimise("simplify_cfg", "sroa")
        thread.run(control.lower_switches, control.give_loops_one_entry)
        before = sum(x.opcode == "atomicrmw" for x in thread.function)
        verify(kernel := structurise(thread.function))
        assert sum(x.opcode == "atomicrmw" for x in kernel) == before
        lower(kernel, thread.function)

    thread = thread_after("\n".join(filter(str.strip, lines)), through_the_kernel_ir)
    for seed in range(6):
        block, expected, steps = 0, seed, 0
        while block < last and steps <= 21:
            expected, steps = (31 * expected + block + 1) % 2**32, steps + 1
            block = jumps[block][expected & 6 != 2]
        execute(thread, x := np.uint32([seed]), y := np.uint32([0]))
        assert (x[0], y[0]) == (expected, steps)


def test_a_counter_survives_a_break():
    body = """br label %head
    head:
    %i = phi i64 [ 0, %start ], [ %next, %latch ]
    %at = getelementptr float, ptr %y, i64 %i
    %a = load float, ptr %at
    %stops = fcmp olt float %a, 0.0
    br i1 %stops, label %end, label %latch
    latch:
    store float 1.0, ptr %at
    %next = add i64 %i, 1
    br label %head
    end:"""
    (loop,) = structurise(thread_after(body).function).body
    assert "%next = add i64 %i, 1" in map(str, loop.body)


RELATIONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "ne")}


@pytest.mark.parametrize("relation", RELATIONS)
@given(
    st.sampled_from("su"),
    st.integers(-128, 127),
    st.integers(-128, 127),
    st.sampled_from([1, -1, 3, -3, 8]),
    st.sampled_from(["add", "sub"]),
    st.tuples(*[st.booleans()] * 3),
)
def test_a_trip_count_is_exact_or_absent(relation, sign, start, bound, step, update, choices):
    """In 8 bits, so that counters do wrap around. A flag is given only where it is true."""
    tests_next, is_constant, has_flags = choices
    low = -128 if sign == "s" else 0

    def read(number, low=low):
        return (number - low) % 256 + low

    i, expected, flags = start, 0, {"nsw": -128, "nuw": 0} if has_flags else {}
    for expected in range(1, 300):  # noqa: B007
        sums = {
            flag: getattr(operator, update)(read(i, x), read(step, x)) for flag, x in flags.items()
        }
        flags = {flag: x for flag, x in flags.items() if read(sums[flag], x) == sums[flag]}
        tested, i = i, getattr(operator, update)(i, step)
        if not RELATIONS[relation](read(i if tests_next else tested), read(bound)):
            break
    else:
        return
    predicate = sign * (relation != "ne") + relation
    kernel = parsed(f"""kernel %x, %y {{
        %first = load i8, ptr %x
        loop %index {{
          carry %i = i8 {start if is_constant else "%first"}, %next
          %next = {update} {" ".join(flags)} i8 %i, {step}
          %more = icmp {predicate} i8 {"%next" if tests_next else "%i"}, {bound}
        }} while %more
    }}""")
    count_iterations(kernel)
    (count,) = (node.count for node in walk(kernel.body) if isinstance(node, Loop))
    if abs(step) == 1 and relation == "ne":
        assert count
    if count:
        kernel.body += parsed(f"kernel {{\nstore i64 {count}, ptr %y\n}}").body
        execute(thread_of(kernel), np.int8([start]), y := np.int64([0]))
        assert y[0] == expected
