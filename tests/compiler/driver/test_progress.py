"""The line that a long compilation shows."""

import io
import sys

import pytest

from adbridge._base import progress
from adbridge.compiler._driver import server
from cuda_ops import X, gradient, op_from

pytestmark = [pytest.mark.slow, pytest.mark.not_mirrored("it would only compile more")]


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal


def shown(monkeypatch, tmp_path, is_terminal, patience):
    monkeypatch.setenv("ADBRIDGE_CACHE", str(tmp_path))
    monkeypatch.setattr(progress, "_PATIENCE", patience)
    monkeypatch.setattr(server, "_TICK", 300)  # so every job is over within one
    monkeypatch.setattr(sys, "stderr", stream := Stream(is_terminal))
    op = op_from("__global__ void k(const double* x, double* y) { y[0] = x[0] * x[0]; }", block=1)
    assert gradient(op)[0] == 2 * X[0]
    return stream.getvalue()


def test_a_terminal_is_told_what_is_compiled_and_is_left_blank(monkeypatch, tmp_path):
    text = shown(monkeypatch, tmp_path, True, 0)
    assert "compiling the pullback of " in text
    assert "\n" not in text
    *lines, blank, end = text.split("\r")
    assert (blank.strip(), end) == ("", "")
    assert len(blank) >= len(lines[-1])


@pytest.mark.parametrize(("is_terminal", "patience"), [(False, 0), (True, 1e9)])
def test_a_log_or_a_quick_compilation_gets_nothing(monkeypatch, tmp_path, is_terminal, patience):
    assert shown(monkeypatch, tmp_path, is_terminal, patience) == ""
