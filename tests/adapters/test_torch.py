"""What is particular to PyTorch."""

import collections
import copy
import dataclasses
import enum
import io
import json

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import adbridge
import adbridge_torch
from adbridge import ArgumentError, NoRuleError, Spec
from frameworks import assert_close, python
from styles import difference, gathered, passed_in, ramp, residuals, several, square, weighted


def leaf(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(leaf(1, 2, 3))
        self.op, self.linear, self.derivative = ramp, difference, square.vjp_op

    def forward(self, x):
        return self.linear(self.op(self.weight, x, start=2))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_leaf_gradient_accumulates_once_per_backward():
    x = leaf(3)
    y = square(x)
    y.backward(retain_graph=True)
    assert x.grad == 6
    y.backward()
    assert x.grad == 12


def test_no_grad():
    with torch.no_grad():
        assert not square(leaf(3)).requires_grad


def test_changing_a_saved_input_raises():
    x = leaf(3) * 1
    y = square(x)
    x += 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_result_can_be_changed_in_place_when_the_pullback_does_not_read_it():
    op = adbridge.op(out=lambda x: x)(lambda x: x * x)
    op.pullback(reads=("x",))(lambda x, out: 2 * x.value * out.grad)
    x = leaf(3)
    op(x).mul_(5).backward()
    assert x.grad == 30


def test_create_graph_without_a_rule_raises():
    x = leaf(3)
    (grad,) = torch.autograd.grad(square(x) + x**3, x, create_graph=True)
    with pytest.raises(NoRuleError, match="second derivative"):
        grad.backward()


def test_lazy_tensors_reach_the_kernel_resolved():
    z = torch.tensor([1 + 2j])
    copied = adbridge.op(out=lambda x: x)(lambda x: x)
    assert copied(z.conj()) == 1 - 2j
    assert copied(z.conj().imag) == -2
    assert copied(torch._efficientzerotensor(1000)).count_nonzero() == 0


def test_mixed_devices_and_odd_tensors():
    x = torch.ones(2)
    with pytest.raises(ArgumentError, match="'x' on cpu, 'y' on meta"):
        ramp(x, x.to("meta"), start=0)
    with pytest.raises(ArgumentError, match="input 'y': it is a sparse"):
        ramp(x, x.to_sparse(), start=0)
    with pytest.raises(ArgumentError, match=r"input 'y': NumPy has no dtype like torch\.float8"):
        ramp(x, x.to(torch.float8_e4m3fn), start=0)


def test_function_class():
    function = adbridge_torch.function(ramp, start=2)
    assert issubclass(function, torch.autograd.Function)
    x = leaf(1, 1)
    function.apply(x, x).sum().backward()
    assert_close(x.grad, [3, 4])


def test_module_trains_copies_and_saves():
    stream = io.BytesIO()
    torch.save(Model(), stream)
    stream.seek(0)
    for model in Model(), copy.deepcopy(Model()), torch.load(stream, weights_only=False):
        assert (model.op, model.derivative) == (ramp, square.vjp_op)
        model(torch.zeros(3, dtype=torch.float64)).sum().backward()
        assert_close(model.weight.grad, [-4, -3, 4])


@pytest.mark.slow
def test_inductor_with_dynamic_shapes_compiles_once():
    @torch.compile(fullgraph=True, dynamic=True)
    def f(x, y):
        return difference(residuals(x.T.sin(), y.T)).sum()

    with torch._dynamo.config.patch(error_on_recompile=True):
        for n in 4, 5, 9:
            x = torch.rand(3, n, dtype=torch.float64, requires_grad=True)
            y = torch.rand(3, n, dtype=torch.float64)
            z = x.T.sin() ** 2 * y.T
            expected = (z[1:] - 2 * z[:-1]).sum()
            assert_close(torch.autograd.grad(f(x, y), x), torch.autograd.grad(expected, x))


class Mode(enum.Enum):
    ONE = 1
    TWO = 2


@dataclasses.dataclass(frozen=True)
class Settings:
    value: float


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.slow
def test_compile_never_reuses_a_stale_constant(backend, dynamic):
    @adbridge.op(out=lambda x, s: x)
    def scaled(x, s, *, k):
        return x * s * float(getattr(k, "value", k))

    x = torch.ones(2)
    kinds = [(2, 3, 4), (2.0, 2.5, 3.5), (Mode.ONE, Mode.TWO)]
    if torch.__version__ >= "2.13":  # an older Dynamo refuses dataclasses
        kinds.append((Settings(2), Settings(3)))
    for values in kinds:
        torch.compiler.reset()
        f = torch.compile(
            lambda x, s, k: scaled(x, s, k=k), backend=backend, dynamic=dynamic, fullgraph=True
        )
        for k in values:
            for s in 2.0, 3.0:
                assert f(x, s, k)[0] == s * getattr(k, "value", k)


def test_compile_tells_ops_of_one_name_apart():
    def times(k):
        return adbridge.op(out=lambda x: x)(lambda x: x * k)

    f = torch.compile(lambda op, x: op(x), backend="aot_eager", fullgraph=True)
    assert [f(times(k), torch.ones(1)).item() for k in (2, 3)] == [2, 3]


def test_compile_of_jvp_without_a_rule_raises():
    x = torch.ones(2)
    f = torch.compile(lambda x: torch.func.jvp(square, (x,), (x,)), backend="aot_eager")
    with pytest.raises(NoRuleError, match="no pushforward"):
        f(x)


def test_backward_inside_compiled_code():
    @torch.compile(backend="eager")
    def step(x):
        torch.compiler.disable(square)(x).sum().backward()

    x = leaf(1, 2)
    step(x)
    assert_close(x.grad, [2, 4])


@pytest.mark.slow
def test_compile_is_the_first_use():
    python(
        "-c",
        "import adbridge, torch\n"
        "op = adbridge.op(out=lambda x: x)(lambda x: x * 2)\n"
        "f = torch.compile(lambda x: op(x), fullgraph=True, backend='eager')\n"
        "assert f(torch.ones(1)) == 2",
    )


@pytest.mark.parametrize("op", [passed_in, residuals, weighted, gathered], ids=lambda op: op.name)
def test_opcheck(op):
    x = torch.rand(3, 2, dtype=torch.float64, requires_grad=True)
    args = {weighted: (x, x[0]), gathered: (x, torch.tensor([0, 0, 1]), x)}.get(op, (x, x))
    args = [a.detach().clone().requires_grad_(a.is_floating_point()) for a in args]
    graph = make_fx(lambda *args: op(*args))(*args).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.adbridge.call.default)
    assert set(torch.library.opcheck(node.target, (args, node.args[1])).values()) == {"SUCCESS"}


def test_export_with_dynamic_shapes():
    class Rows(torch.nn.Module):
        def forward(self, x):
            return difference(x)

    program = torch.export.export(
        Rows(), (torch.ones(4),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    assert_close(program.module()(torch.ones(7)), -np.ones(6))


@pytest.mark.slow
def test_saved_program_runs_in_another_process(tmp_path):
    program = torch.export.export(Model(), (torch.zeros(3, dtype=torch.float64),))
    torch.export.save(program, tmp_path / "model.pt2")
    script = (
        "import adbridge_torch, styles, torch\n"
        "model = torch.export.load('model.pt2').module()\n"
        "model(torch.zeros(3, dtype=torch.float64)).sum().backward()\n"
        "print(model.weight.grad.tolist())"
    )
    assert python("-c", script, cwd=tmp_path).stdout.strip() == "[-4.0, -3.0, 4.0]"


def test_stored_format_1_still_runs():
    key = {"id": "0", "format": 1, "mapped": 1, "op": "styles.ramp", "adjoint": None, "path": []}
    key |= {"present": [1, 1], "static": "{'start': 2}"}
    x = torch.ones(1, 2)
    assert_close(torch.ops.adbridge.call([x, x], json.dumps(key))[0], [[3, 4]])
    key["derivative"] = ["pullback", [1, 1], [0], [1], [1, 0]]
    assert_close(torch.ops.adbridge.call([x, x, x], json.dumps(key))[0], [[2, 3]])
    with pytest.raises(ArgumentError, match="later adbridge"):
        torch.ops.adbridge.call([x, x], json.dumps(key | {"format": 4}))


def test_saved_program_never_guesses_between_ops_of_one_name():
    def times(k, **options):
        return adbridge.from_torch(lambda d: d["x"] * k, **options)

    def run(op):
        key = {"id": str(id(op)), "format": 1, "mapped": 0, "op": op.name, "adjoint": None}
        key |= {"path": [], "present": [1], "static": "{'_tree': (({'x': 0},), {})}"}
        return torch.ops.adbridge.call([torch.ones(1)], json.dumps(key))[0]

    ops = times(2), times(3), times(4, name="quadruple")
    assert run(ops[2]) == 4
    with pytest.raises(ArgumentError, match="2 ops have that name"):
        run(ops[0])


def test_ops_with_different_results_in_one_graph():
    def f(x):
        product, _, total = several(x, square(x))
        return square(product) + total

    x = leaf(1, 2)
    assert_close(torch.compile(f, backend="aot_eager", fullgraph=True)(x), [6, 69])


def test_default_device_does_not_move_results():
    x = torch.ones(2)
    op = adbridge.op(out=lambda x: Spec(1, x.dtype))(lambda x, out: out.fill(1))
    with torch.device("meta"):
        assert op(x).is_cpu


@adbridge.op(out=lambda x, *, by: x)
def changed(x, *, by):
    return by(x) if callable(by) else np.copysign(x * (abs(by) + 1), by).astype(x.dtype)


@pytest.mark.parametrize(
    "values",
    [
        [*map(lambda c: lambda x: c * x, (1, 2, 3))],
        [0.0, -0.0, 0.0],
        [np.float32(1), np.float32(2), np.int64(-3)],
    ],
    ids=["closures", "zeros", "NumPy scalars"],
)
@pytest.mark.slow
def test_compiled_code_follows_a_new_static_value(values):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, by: changed(x, by=by), backend="aot_eager", fullgraph=True)
    for by in values:
        assert_close(compiled(torch.ones(1), by), changed(torch.ones(1), by=by))


@pytest.mark.slow
def test_a_saved_program_keeps_odd_static_values_and_foreign_ops(tmp_path):
    (tmp_path / "ops.py").write_text("""
import adbridge, numpy as np, torch
square = adbridge.from_torch(lambda x: x * x, name="saved.square")
ODD = (float("-inf"), float("nan"), -0.0, complex(-0.0, np.inf), np.float32(0.1), np.True_,
       np.dtype("i2"), frozenset([1]), b"a", "inf")

@adbridge.op(out=lambda x, *, odd: x)
def same(x, *, odd):
    return x + (repr(odd) == repr(ODD))

same.pullback(lambda x, out, *, odd: out.grad)

class Model(torch.nn.Module):
    def forward(self, x):
        return square(same(x, odd=ODD))
""")
    start = (
        "import sys; sys.path.insert(0, '.'); import adbridge_torch, ops, torch; x = torch.ones(2);"
    )
    save = "torch.export.save(torch.export.export(ops.Model(), (x,)), 'model.pt2')"
    python("-c", start + save, cwd=tmp_path)
    load = "y = torch.export.load('model.pt2').module()(x.requires_grad_()); y.sum().backward();"
    found = python("-c", f"{start}{load} print(y.tolist(), x.grad.tolist())", cwd=tmp_path)
    assert found.stdout == "[4.0, 4.0] [4.0, 4.0]\n"


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize("value", [Pair(1, 2.0), torch.Size([2, 3]), (1, (2.5, None))], ids=repr)
def test_compile_keeps_the_type_of_a_static_tuple(value):
    op = adbridge.op(out=lambda x: x)(lambda x, *, v: x * len(repr(v)))
    torch.compiler.reset()
    compiled = torch.compile(lambda x, v: op(x, v=v), backend="aot_eager", fullgraph=True)
    assert compiled(torch.ones(()), value) == len(repr(value))


def test_compile_keeps_the_containers_of_foreign_ops():
    layer = torch.nn.Linear(1, 1)
    module = adbridge.from_torch(layer)
    nested = adbridge.from_torch(
        lambda x: collections.OrderedDict(a=Pair(2 * x, [3 * x, None]), b=x.max(0))
    )

    def f(x, params):
        return nested(module(x, params=params))

    x = torch.ones(1)
    found = torch.compile(f, backend="aot_eager", fullgraph=True)(x, layer.state_dict())
    assert found == {"a": (2 * layer(x), [3 * layer(x), None]), "b": (layer(x), 0)}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["torch.bfloat16", "torch.float32"])
def test_ml_dtypes_loads_only_for_bfloat16(dtype):
    """Any op loads this adapter once PyTorch is imported, so that must be quick."""
    script = (
        "import sys, torch, adbridge; op = adbridge.op(out=lambda x: x)(lambda x: x + x);"
        f"print(op(torch.ones(1, dtype={dtype})).item(), 'ml_dtypes' in sys.modules)"
    )
    assert python("-c", script).stdout.split() == ["2.0", str("bfloat" in dtype)]
