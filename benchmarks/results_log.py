"""The log of a long benchmark's finished runs, from which it goes on after an interruption."""

import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path


def resumed(log: Path, measure: Callable[[list[dict]], Iterable[dict]]) -> list[dict]:
    """The rows in `log`, and then those that `measure` yields when it is given them. Each is logged as it comes."""
    rows = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    for row in measure(list(rows)):
        rows.append(row)
        print(row, file=sys.stderr, flush=True)
        with log.open("a") as file:
            print(json.dumps(row), file=file)
    return rows
