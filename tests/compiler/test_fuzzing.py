"""A few seeded minutes of the fuzzer, and that it can fail."""

import math

import pytest

from frameworks import python
from fuzzing import compare, oracle, tiles


@pytest.mark.slow
def test_random_kernels_match_the_oracle():
    assert "'right': 6" in python("-m", "fuzzing", 0, 6).stdout


@pytest.mark.slow
def test_a_pointer_that_is_fixed_in_nested_loops_with_checkpoints():
    assert "'ran as segments': 1" in python("-m", "fuzzing", 800025, 1, "--only=threads").stdout


@pytest.mark.slow
@pytest.mark.not_mirrored("the interpreter would take minutes")
@pytest.mark.parametrize("seed", [0, 2, 7])
def test_random_tiles_match_pytorch(seed):
    assert tiles.check(seed, prints=True) == {"tiles"}


@pytest.mark.slow
def test_planted_faults_are_caught_or_harmless():
    printed = python("-m", "fuzzing", 0, 24, "--faults").stdout
    assert all(f"{kind}, caught" in printed for kind in ("index", "barrier", "atomic"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [41, 42, 44, 45])
def test_random_kernels_match_the_oracle_as_ptx(seed, cupy):
    compare.check(seed, cupy, prints=True)


def test_a_wrong_slope_is_noticed(monkeypatch):
    wrong = oracle.smooth(math.sin, lambda t: 1.01 * math.cos(t), *oracle.WAVES[2:4])
    monkeypatch.setitem(oracle.FUNCTIONS, "sin", wrong)
    with pytest.raises(AssertionError, match="pullback, in blocks of"):
        compare.check(3)


@pytest.mark.slow
def test_a_derivative_whose_collectives_are_all_optimised_away():
    assert "'ran as lanes': 1" in python("-m", "fuzzing", 930014, 1, "--only=lanes").stdout


@pytest.mark.slow
@pytest.mark.not_mirrored("the interpreter would take minutes")
def test_a_pullback_on_which_llvms_value_numbering_did_not_settle():
    assert tiles.check(941003, prints=False) == {"tiles"}


@pytest.mark.slow
def test_random_searches_whose_results_are_saved():
    printed = python("-m", "fuzzing", 1000, 2, "--searches").stdout
    assert "'right': 2" in printed
    assert "ran as saving" in printed


@pytest.mark.slow
def test_random_idioms_and_near_misses():
    printed = python("-m", "fuzzing", 0, 12, "--idioms").stdout
    assert all(x in printed for x in ("'right': 12", "near miss", "without its maximum"))


@pytest.mark.slow
def test_two_reverse_steps_through_a_growing_tape_of_a_structs_floats():
    assert "'right': 1" in python("-m", "fuzzing", 960191, 1, "--only=threads").stdout
