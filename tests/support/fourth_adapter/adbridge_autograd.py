"""An adapter for HIPS autograd, as an outside package would write it. The core knows nothing of it:
it is found by the entry point in the folder beside this file.

Autograd's arrays are NumPy's, in a box for each differentiation that is under way.
"""

import autograd.numpy as anp
import numpy as np
from autograd import make_jvp, make_vjp
from autograd.builtins import tuple as traced_tuple
from autograd.extend import Box, defjvp_argnums, defvjp_argnums, primitive
from autograd.tracer import getval

from adbridge import ConversionError
from adbridge.adapter import Adapter, Buffers, Record

FIRST = 3
"""The position of the first array among the arguments of `result_of`."""


@primitive
def result_of(call, results, index, *args):
    """Ties one result, which is already computed, to the arguments."""
    return results[index]


def conjugated(arrays):
    """Autograd's cotangents are the conjugates of PyTorch's."""
    return [x if x is None or not anp.iscomplexobj(x) else anp.conj(x) for x in arrays]


def shape_token(x):
    return anp.expand_dims(x, -1)[..., np.empty(0, int)]


def make_pullback(positions, _, given, __):
    call, results, index, *args = given
    record = call.record(args, results, shape_token)
    active = tuple(FIRST + i in positions for i in range(len(args)))

    def pullback(cotangent):
        cotangents = [cotangent if i == index else None for i in range(len(record.outputs))]
        grads = conjugated(call.pullback(adapter, record, conjugated(cotangents), active))
        return [grads[position - FIRST] for position in positions]

    return pullback


def pushforward(positions, tangents, _, given, __):
    call, results, index, *args = given
    seeds = [dict(zip(positions, tangents, strict=True)).get(FIRST + i) for i in range(len(args))]
    found = call.pushforward(adapter, Record(args, (True,) * len(args), results), seeds)[index]
    return np.zeros_like(results[index]) if found is None else found


defvjp_argnums(result_of, make_pullback)
defjvp_argnums(result_of, pushforward)


class Engine:
    def vjp(self, f, primals, seeds):
        pull, _ = make_vjp(lambda xs: traced_tuple(f(*xs)))(tuple(primals))
        return conjugated(pull(tuple(conjugated(seeds))))

    def jvp(self, f, primals, seeds):
        return make_jvp(lambda xs: traced_tuple(f(*xs)))(tuple(primals))(tuple(seeds))[1]


class AutogradAdapter(Adapter):
    name = "autograd"

    def owns(self, kind):
        return issubclass(kind, Box)

    def describe(self, x):
        value = np.asarray(getval(x))
        return value.shape, value.dtype, "cpu"

    def scalar(self, value, dtype, like):
        return np.full((), value, dtype)

    def default_float(self):
        return np.dtype(float)

    def zeros(self, spec, like):
        return np.zeros(spec.shape, spec.dtype)

    def admit(self, x):
        return x if isinstance(x, np.ndarray) else None

    def apply(self, call, args):
        results = call.run([np.asarray(getval(x)) for x in args], Buffers.plain(np))
        return [
            result_of(call, results, index, *args) if has_derivative else results[index]
            for index, has_derivative in enumerate(call.differentiable)
        ]

    def lend(self, x):
        raise ConversionError("it is being differentiated, and would lose its derivative.")

    def adopt(self, array):
        return array

    def engine(self):
        return Engine()


adapter = AutogradAdapter()
