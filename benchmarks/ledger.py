"""A pytest plugin that writes each test's outcome as it comes, and resumes where it stopped."""

import json
from collections import Counter
from pathlib import Path

import pytest


def read(path: Path, stage: str) -> dict[str, str]:
    """The latest outcome of each of a stage's tests."""
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return {row["test"]: row["outcome"] for row in rows if row["stage"] == stage}


def write(path: Path, stage: str, test: str, outcome: str) -> None:
    with path.open("a") as file:
        file.write(json.dumps({"stage": stage, "test": test, "outcome": outcome}) + "\n")


FINISHED = "the whole stage"  # the name under which a stage that reached its end is written


def verdict(path: Path, stage: str) -> str:
    outcomes = read(path, stage)
    finished = outcomes.pop(FINISHED, None)
    counts = Counter(outcomes.values())
    state = "FAILED" if counts["failed"] or finished == "failed" else finished or "unfinished"
    details = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
    return f"{state} ({details})" if details else state


class _Ledger:
    def __init__(self, config: pytest.Config) -> None:
        self.path, self.stage = config.getoption("ledger"), config.getoption("stage")
        self.writes = not hasattr(config, "workerinput")  # xdist's workers report to their parent

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        done = read(self.path, self.stage)
        items[:] = [item for item in items if done.get(item.nodeid, "failed") == "failed"]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self.writes and (report.when == "call" or not report.passed):
            write(self.path, self.stage, report.nodeid, report.outcome)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--ledger", type=Path)
    parser.addoption("--stage")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Ledger(config))
