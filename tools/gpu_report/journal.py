"""What the parts have done so far. It is a file of JSON lines, so that a crash loses nothing."""

import json
from pathlib import Path
from typing import NamedTuple

DUE, STARTED = "due", "started"


class Record(NamedTuple):
    name: str
    outcome: str
    detail: str = ""


class Journal:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "journal.jsonl"
        self._path.touch()

    def add(self, *records: Record) -> None:
        with self._path.open("ab", buffering=0) as file:  # one write, as workers share the file
            file.write("".join(f"{json.dumps(record)}\n" for record in records).encode())

    def _records(self) -> list[Record]:
        return [Record(*json.loads(line)) for line in self._path.read_text().splitlines()]

    def latest(self) -> dict[str, Record]:
        """For each name, in the order of their first records."""
        return {record.name: record for record in self._records()}

    def count(self, name: str, outcome: str) -> int:
        return sum(record[:2] == (name, outcome) for record in self._records())

    def with_outcome(self, outcome: str) -> list[str]:
        return [name for name, record in self.latest().items() if record.outcome == outcome]
