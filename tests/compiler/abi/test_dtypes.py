"""The dtype table, against NumPy."""

import numpy as np
import pytest

from adbridge._base.spec import is_inexact
from adbridge.compiler._abi.dtypes import DTYPES, FLOAT_DTYPES


@pytest.mark.parametrize("name", DTYPES)
def test_a_row(name):
    scalar, dtype = DTYPES[name], np.dtype(name)
    assert scalar.bytes == dtype.itemsize
    assert (name in FLOAT_DTYPES) == is_inexact(dtype)  # or it would silently get no gradient
    if name in FLOAT_DTYPES:
        third = np.array(1 / 3, dtype)
        assert scalar.pack(1 / 3) == third.tobytes()[::-1]
        assert scalar.unpack(scalar.pack(1 / 3)) == third
