"""`make report`: write the tables and the chart of the docs from `benchmarks/results`.

A GPU run of `make validate` on the present source is first copied there, under its card's name.
"""

import argparse
import json
import re
import shutil
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from kdkernels.core.operators import source_digest

from . import language, ledger, report, validate
from .cases import HEADLINE

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
PAGES = [ROOT / "README.md", ROOT / "docs" / "benchmarks.md"]
SIDES = {"eager": "eager", "inductor": "torch.compile", "ours": "kdkernels"}
STEPS = {
    "vid": "ResNet-50 to 18, VID",
    "vid-factor": "the same, with `VariationalFactor` heads",
    "gram-attention": "the same, Gram attention",
    "causal-lm": "GPT-2 to DistilGPT-2",
}
# An H100's bytes and flops a second, as assumed for the estimates.
MEMORY, CACHE, TENSOR_CORES = 3e12, 5.5e12, 650e12


def _counted() -> dict[str, dict]:
    rows = json.loads((RESULTS / "counted.json").read_text())
    return {row["case"].removesuffix(" bfloat16"): row for row in rows}


def _table(headers: Sequence[str], rows: Sequence[Sequence[object]], digits: int = 2) -> str:
    return tabulate(rows, headers, tablefmt="github", floatfmt=f".{digits}f")


def _headline() -> str:
    counted = _counted()
    timed = {each.case: each for each in report.read(RESULTS / "cpu-main.jsonl")[1]}
    rows = []
    for case, words in HEADLINE.items():
        maps, cpu = [counted[case][side]["maps"] for side in SIDES], timed[f"{case} float32"]
        rows.append((words, *maps, f"{cpu.eager:.1f}x", f"{cpu.compiled:.1f}x"))
    maps_moved = [f"maps, {name}" for name in SIDES.values()]
    return _table(("loss", *maps_moved, "CPU speed, eager", "CPU speed, compiled"), rows, 1)


def _gains() -> str:
    path, rows = RESULTS / "cpu-steps.jsonl", []
    found = {(x["case"].split(",")[0], x["contender"]): x for x in report.pooled(path)}
    for recipe, words in STEPS.items():
        names = "eager", "ours Distiller", "eager compile", "ours Distiller compile"
        sides = [found[recipe, name] for name in names]
        times = [statistics.median(each["microseconds"]) / 1e6 for each in sides]
        memory = [each["peak_bytes"] / 2**30 for each in sides[:2]]
        rows.append((words, *memory, f"{times[0] / times[1]:.2f}x", f"{times[2] / times[3]:.2f}x"))
    headers = "step", "GiB by hand", "GiB with kdkernels", "speed, eager", "speed, compiled"
    return _table(headers, rows)


def _counted_steps(name: str) -> str:
    rows = []
    for row in json.loads((RESULTS / name).read_text()):
        alone, sides = row["alone"]["gib"], (row["by hand"], row["ours"])
        added, flops = (
            [x["gib"] - alone for x in sides],
            [x["gflop"] for x in sides if "gflop" in x],
        )
        rows.append((row["recipe"], row["batch"], alone, *added, *flops))
    headers = "recipe", "batch", "GiB, student alone", "GiB added by hand", "GiB added by ours"
    return _table((*headers, "GFLOP by hand", "GFLOP, ours")[: len(rows[0])], rows)


def _traffic() -> str:
    rows = [
        (case, x["floor"], *[x[side]["maps"] for side in SIDES], x["ours"]["compiled_maps"])
        for case, x in _counted().items()
    ]
    return _table(("case", "floor", *SIDES.values(), "kdkernels, compiled"), rows)


def _launches() -> str:
    rows = [
        (
            case,
            *[x[side]["launches"] for side in SIDES],
            x["eager"]["peak_maps"],
            x["ours"]["peak_maps"],
        )
        for case, x in _counted().items()
    ]
    launches = [f"launches, {name}" for name in SIDES.values()]
    return _table(("case", *launches, "peak maps, eager", "peak maps, kdkernels"), rows)


def _products() -> str:
    def least_microseconds(side: dict[str, float], map_bytes: int) -> int:
        moved = max(side["maps"] / MEMORY, side.get("cache_maps", 0) / CACHE) * map_bytes
        return round(1e6 * max(moved, side["gflop"] * 1e9 / TENSOR_CORES))

    rows = []
    for case, x in _counted().items():
        ours, size = x["ours"], x["map_bytes"]
        rival = x.get("cublas", x["inductor"])
        if ours["gflop"]:
            own = ours["maps"], ours["cache_maps"], ours["gflop"], least_microseconds(ours, size)
            rows.append(
                (case, *own, rival["maps"], rival["gflop"], least_microseconds(rival, size))
            )
    own_headers = "maps", "maps asked of L2", "GFLOP", "µs at least"
    return _table(("case", *own_headers, "rival's maps", "its GFLOP", "its µs at least"), rows, 1)


def _wide_summary() -> str:
    machine, comparisons = report.read(RESULTS / "cpu-wide.jsonl")
    groups: dict[str, list[report.Comparison]] = {}
    for each in comparisons:
        if each.slowest_interface:
            groups.setdefault(each.case.split()[0], []).append(each)
    rows = []
    for name, group in groups.items():
        worst = min(group, key=lambda each: each.slowest_interface or 0)
        mean = report.geometric_mean(group, "eager")
        rows.append((name, len(group), mean, worst.slowest_interface, worst.case))
    headers = "loss", "cases", "x eager, geometric mean", "worst interface", "in the case"
    return f"{report.describe(machine)}\n\n{_table(headers, rows)}"


def keep(run: Path) -> None:
    """Copy a run of `make validate` among the results, if it timed anything on a GPU."""
    speed = report.rows(run / "speed.jsonl")
    if speed and " CPU, " not in speed[0]["device"]:
        folder = RESULTS / "gpu" / re.sub(r"\W+", "-", speed[0]["device"]).lower()
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(run, folder, ignore=shutil.ignore_patterns("log.txt"))


def _gpu_runs() -> list[Path]:
    return sorted(each.parent for each in RESULTS.glob("gpu/*/speed.jsonl"))


def _verdicts(run: Path) -> dict[str, str]:
    return {each.name: ledger.verdict(run / "tests.jsonl", each.name) for each in _stages(run)}


def _stages(run: Path) -> list[validate.Stage]:
    return [each for each in validate.stages(run, tiny=False) if not each.preparation]


def _gpu_status() -> str:
    sentences = []
    for run in _gpu_runs():
        machine, comparisons = report.read(run / "speed.jsonl")
        losses = [each for each in comparisons if each.level == "loss" and each.best]
        states = Counter(verdict.split()[0].lower() for verdict in _verdicts(run).values())
        checks = ", ".join(f"{count} {state}" for state, count in sorted(states.items()))
        sentences.append(f"**The kernels have run on: {machine['device']}.** Stages: {checks}.")
        if mean := report.geometric_mean(losses, "best"):
            sentences.append(
                f"Over {len(losses)} cases, their speed is {mean:.2f}x the best alternative's."
            )
    return "\n".join(sentences) or "**The kernels have not been run or timed on a GPU.**"


def _gpu_tables() -> str:
    parts = []
    for run in _gpu_runs():
        parts.append(report.table(run / "speed.jsonl"))
        if (run / "cold.jsonl").exists():
            parts.append(report.cold_table(run / "cold.jsonl"))
        parts.append(tabulate(_verdicts(run).items(), ("stage", "verdict"), "github"))
    return "\n\n".join(parts) or "There is no GPU run yet."


def filled(page: Path) -> str:
    """The page, with each `<!-- name -->` ... `<!-- end -->` block made afresh."""
    blocks = {
        "headline": _headline,
        "hardware": lambda: report.describe(report.read(RESULTS / "cpu-main.jsonl")[0]),
        "gains": _gains,
        "counted-steps": lambda: _counted_steps("counted-steps.json"),
        "resident": lambda: _counted_steps("cpu-resident.json"),
        "cpu-steps": lambda: report.table(RESULTS / "cpu-steps.jsonl"),
        "language": lambda: language.table(RESULTS / "cpu-language.jsonl"),
        "traffic": _traffic,
        "launches": _launches,
        "products": _products,
        "cpu-untuned": lambda: report.table(RESULTS / "cpu-untuned.jsonl"),
        "cpu-tiny": lambda: report.table(RESULTS / "cpu-tiny.jsonl"),
        "cpu-main": lambda: report.table(RESULTS / "cpu-main.jsonl"),
        "cpu-wide": _wide_summary,
        "gpu-status": _gpu_status,
        "gpu": _gpu_tables,
        "cold-start": lambda: report.cold_table(RESULTS / "cpu-cold.jsonl"),
        "host": lambda: (RESULTS / "host.md").read_text().strip(),
    }
    return re.sub(
        r"<!-- (\S+) -->\n.*?<!-- end -->",
        lambda block: f"<!-- {block[1]} -->\n{blocks[block[1]]()}\n<!-- end -->",
        page.read_text(),
        flags=re.DOTALL,
    )


def chart(path: Path) -> None:
    from matplotlib.figure import Figure  # the tables alone do not need it

    counted, figure = _counted(), Figure((8, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    colours = "#bbb", "#e08a2e", "#1f6fb2"
    for shift, colour, (side, label) in zip((-0.28, 0, 0.28), colours, SIDES.items(), strict=True):
        places = [k + shift for k in range(len(HEADLINE))]
        maps = [counted[case][side]["maps"] for case in HEADLINE]
        bars = axes.barh(places, maps, 0.28, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    axes.set_yticks(range(len(HEADLINE)), list(HEADLINE.values()))
    axes.set(
        xscale="log",
        xlim=(1, 1500),
        xlabel="feature maps moved, forward plus backward (counted, not timed)",
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    latest = ROOT / "runs" / "validate" / source_digest()
    parser.add_argument("run", type=Path, nargs="?", default=latest, help="the run's folder")
    keep(parser.parse_args().run)
    for page in PAGES:
        page.write_text(filled(page))
    chart(ROOT / "docs" / "traffic.png")
