"""Each model's run across the bridge follows its native one."""

import numpy as np
import pytest

from frameworks import ROOT, python


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "library", "models"),
    [("jax_models_in_pytorch", "flax", 2), ("transformer_in_jax", "transformers", 1)],
)
def test_the_losses_agree_and_fall(example, library, models):
    pytest.importorskip("optax", reason="needs the `models` extra")
    pytest.importorskip(library, reason="needs the `models` extra")
    rows = python(ROOT / f"examples/{example}.py").stdout.splitlines()[1:]
    for run in np.split(np.array([row.split()[-2:] for row in rows], float), models):
        np.testing.assert_allclose(*run.T, rtol=2e-3, atol=2e-6)
        assert run[-1, 0] < run[0, 0] / 5
