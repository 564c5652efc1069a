"""A pytest plug-in that lists the GPU tests in the journal; or, as a worker, runs its share."""

import os
import sys
import zlib
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
from journal import DUE, STARTED, Journal, Record

_FIRST = (
    "tests/compiler/runtime",
    "tests/compiler/triton",
    "tests/ptx",
    "tests/adapters",
    "tests/project",
    "tests/compiler",
)
"""The launch and derived code say the most, as only an interpreter has run them otherwise."""
_journal = Journal(Path(os.environ["ADBRIDGE_REPORT"]))
_worker, _workers, _start = os.environ.get("ADBRIDGE_WORKER", "//").split("/", 2)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed and not _worker:
        lacks = any(x in str(report.longrepr) for x in ("ModuleNotFoundError", "MissingDependency"))
        reason = str(report.longrepr).splitlines()[-1].removeprefix("E").strip()
        _journal.add(Record(report.nodeid, "skipped" if lacks else "failed", reason))


def _uses_a_gpu(item: pytest.Function) -> bool:
    return bool(item.get_closest_marker("gpu")) or "cupy" in item.fixturenames


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    if _worker:
        due = (x for x in _journal.with_outcome(DUE) if x.startswith(_start))
        own = [x for x in due if zlib.crc32(x.encode()) % int(_workers) == int(_worker)]
        found = {item.nodeid: item for item in items}
        _journal.add(
            *(Record(x, "skipped", "it is no longer there") for x in own if x not in found)
        )
        items[:] = [found[name] for name in own if name in found]
        return
    rows: dict[object, int] = {}
    order = {}
    for item in filter(_uses_a_gpu, items):  # each test's first row, before any test's second
        rows[item.function] = rows.get(item.function, 0) + 1
        folder = [*map(item.nodeid.startswith, _FIRST), True].index(True)
        order[item.nodeid] = rows[item.function] > 1, folder
    _journal.add(*(Record(name, DUE) for name in sorted(order, key=order.__getitem__)))
    items.clear()


def pytest_runtest_logstart(nodeid: str) -> None:
    _journal.add(Record(nodeid, STARTED, _worker))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    report = yield
    if report.failed and "adbridge's source folder, run: pip install" in report.longreprtext:
        _journal.add(Record(item.nodeid, "skipped", "it needs the compiler, or another package"))
    elif report.skipped:
        _journal.add(Record(item.nodeid, "skipped", report.longrepr[-1].removeprefix("Skipped: ")))
    elif report.failed or report.when == "call":
        _journal.add(Record(item.nodeid, report.outcome, report.longreprtext[-4000:]))
    if report.failed and _context_is_dead():
        item.session.shouldstop = "a new process must go on"
    return report


def _context_is_dead() -> bool:
    if not getattr(sys.modules.get("frameworks"), "HAS_GPU", False):
        return False
    try:
        sys.modules["frameworks"].torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
