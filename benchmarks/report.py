"""`python -m benchmarks.report FILE`: one table from a file of raw timings."""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate


class Comparison(NamedTuple):
    """One case. Ratios are the alternative's median time over ours."""

    level: str
    case: str
    batch: int
    microseconds: float
    eager: float | None
    compiled: float | None  # both under torch.compile
    best: float | None  # the best alternative against the better of ours
    graphs: float | None  # both under CUDA graphs
    slowest_interface: float | None  # against eager
    bandwidth: float | None  # the floor's bytes a second, as a share of a copy's
    memory: float | None  # eager's peak over ours


def rows(path: Path) -> list[dict[str, Any]]:
    """The machine, and then the results, as far as a run has got."""
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def pooled(path: Path) -> list[dict[str, Any]]:
    """One result for each case and contender, with the rounds of every run that the file holds."""
    found: dict[tuple[object, ...], dict[str, Any]] = {}
    for row in rows(path)[1:]:
        key = row["level"], row["case"], row["batch"], row["contender"]
        earlier = found[key]["microseconds"] if key in found else []
        found[key] = row | {"microseconds": earlier + row["microseconds"]}
    return list(found.values())


def read(path: Path) -> tuple[dict[str, Any], list[Comparison]]:
    """A case that lacks our own time is left out, and any other missing row leaves a gap."""
    machine = rows(path)[0]
    cases: dict[tuple[str, str, int], dict[str, Any]] = defaultdict(dict)
    for row in pooled(path):
        cases[row["level"], row["case"], row["batch"]][row["contender"]] = row
    return machine, [
        _compare(key, each, machine["copy_bytes_per_second"])
        for key, each in cases.items()
        if any(name.startswith("ours") and not name.endswith(("graph", "compile")) for name in each)
    ]


def _compare(key: tuple[str, str, int], rows: dict[str, Any], bandwidth: float) -> Comparison:
    times = {name: statistics.median(row["microseconds"]) for name, row in rows.items()}
    graphs = {name: times.pop(name) for name in list(times) if name.endswith("graph")}
    ours = {name: times.pop(name) for name in list(times) if name.startswith("ours")}
    our_compiled = [ours.pop(name) for name in list(ours) if "compile" in name]
    first = "ours functional" if "ours functional" in ours else next(iter(ours))
    time = ours[first]

    def ratio(theirs: list[float], own: float | None = time) -> float | None:
        return min(theirs) / own if theirs and own else None

    eager = [times["eager"]] if "eager" in times else []
    our_graph, floor = graphs.pop("ours functional graph", None), rows[first].get("floor_bytes")
    return Comparison(
        *key,
        microseconds=time,
        eager=ratio(eager),
        compiled=ratio(
            [each for name, each in times.items() if "compile" in name],
            min(our_compiled, default=None),
        ),
        best=ratio(list(times.values()), min([time, *our_compiled])),
        graphs=ratio(list(graphs.values()), our_graph),
        slowest_interface=ratio(eager, max(ours.values())),
        bandwidth=floor and floor / (time * 1e-6) / bandwidth,
        memory=ratio([rows["eager"]["peak_bytes"]] if eager else [], rows[first]["peak_bytes"]),
    )


def geometric_mean(comparisons: list[Comparison], field: str) -> float | None:
    ratios = [ratio for each in comparisons if (ratio := getattr(each, field))]
    return statistics.geometric_mean(ratios) if ratios else None


def describe(machine: dict[str, Any]) -> str:
    code = f"commit {machine['commit']}" if machine["commit"] else f"source {machine['source']}"
    versions = f"torch {machine['torch']}, Triton {machine['triton']}, {code}"
    bandwidth = machine["copy_bytes_per_second"] / 1e9
    return f"{machine['device']}; {versions}; a copy moves {bandwidth:.0f} GB/s."


def table(path: Path) -> str:
    machine, comparisons = read(path)
    losses = [each for each in comparisons if each.level == "loss"]
    means = [geometric_mean(losses, field) for field in Comparison._fields[4:9]]
    rows = [
        *comparisons,
        *[("loss", "geometric mean", None, None, *means, None, None)] * bool(losses),
    ]
    columns = {
        "level": "",
        "case": "",
        "batch": "",
        "ours, µs": ".0f",
        "x eager": ".2f",
        "x compile": ".2f",
        "x best": ".2f",
        "x compile, as CUDA graphs": ".2f",
        "slowest interface, x eager": ".2f",
        "share of copy": ".0%",
        "x less memory": ".1f",
    }
    filled = {
        name: own for name, own in zip(columns, zip(*rows, strict=True), strict=False) if any(own)
    }
    formats = [columns[name] for name in filled]
    return f"{describe(machine)}\n\n{tabulate(filled, 'keys', 'github', floatfmt=formats)}"


def cold_table(path: Path) -> str:
    machine, *results = rows(path)
    seconds = {(row["case"], row["contender"]): row["seconds"] for row in results}
    table = [
        (case, seconds.get((case, "ours functional")), seconds.get((case, "eager compile")))
        for case in dict.fromkeys(row["case"] for row in results)
    ]
    headers = "case", "first step, ours, s", "first step, torch.compile, s"
    return f"{describe(machine)}\n\n{tabulate(table, headers, 'github', floatfmt='.1f')}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    print(table(parser.parse_args().file))
