"""`make report`: write the tables and the chart of the docs from `benchmarks/results`.

A GPU run of `make validate` on the present source is first copied there, under its card's name.
"""

import argparse
import json
import re
import shutil
from collections import Counter
from pathlib import Path

from tabulate import tabulate

from . import ledger, report, timing, validate
from .cases import HEADLINE

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
PAGES = [ROOT / "README.md", ROOT / "docs" / "benchmarks.md"]


def _counted() -> dict[str, dict]:
    rows = json.loads((RESULTS / "counted.json").read_text())
    return {row["case"].removesuffix(" bfloat16"): row for row in rows}


def _headline() -> str:
    counted = _counted()
    timed = {each.case: each for each in report.read(RESULTS / "cpu-main.jsonl")[1]}
    rows = []
    for case in HEADLINE:
        cpu = timed[f"{case} float32"]
        rows.append(
            (
                case,
                counted[case]["eager"]["maps"],
                counted[case]["ours"]["maps"],
                cpu.eager,
                cpu.compiled,
            )
        )
    headers = "case", "maps moved, eager", "maps moved, kernels", "CPU, x eager", "CPU, x compile"
    return tabulate(rows, headers, tablefmt="github", floatfmt=".1f")


def _counted_table() -> str:
    fields = {"maps": "maps", "launches": "launches", "peak_maps": "peak maps"}
    sides = [(field, side) for field in fields for side in ("ours", "eager")]
    rows = [
        (case, row["floor"], *(row[side][field] for field, side in sides))
        for case, row in _counted().items()
    ]
    headers = "case", "floor", *(f"{fields[field]}, {side}" for field, side in sides)
    return tabulate(rows, headers, tablefmt="github", floatfmt=".2f")


def _wide_summary() -> str:
    machine, comparisons = report.read(RESULTS / "cpu-wide.jsonl")
    groups: dict[str, list[report.Comparison]] = {}
    for each in comparisons:
        if each.slowest_interface:
            name = each.case.split()[0] if each.level == "loss" else each.level
            groups.setdefault(name, []).append(each)
    rows = []
    for name, group in groups.items():
        worst = min(group, key=lambda each: each.slowest_interface or 0)
        rows.append(
            (
                name,
                len(group),
                report.geometric_mean(group, "eager"),
                worst.slowest_interface,
                worst.case,
            )
        )
    headers = "loss or level", "cases", "x eager, geometric mean", "worst interface", "in the case"
    return f"{report.describe(machine)}\n\n{tabulate(rows, headers, 'github', floatfmt='.2f')}"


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
        "counted": _counted_table,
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

    counted, figure = _counted(), Figure((7, 3.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for shift, side, label, colour in (
        (-0.2, "eager", "eager PyTorch", "#aaa"),
        (0.2, "ours", "kdkernels", "#1f6fb2"),
    ):
        places = [k + shift for k in range(len(HEADLINE))]
        bars = axes.barh(
            places,
            [counted[case][side]["maps"] for case in HEADLINE],
            0.4,
            label=label,
            color=colour,
        )
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    axes.set_yticks(range(len(HEADLINE)), HEADLINE)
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
    latest = ROOT / "runs" / "validate" / timing.source_digest()
    parser.add_argument("run", type=Path, nargs="?", default=latest, help="the run's folder")
    keep(parser.parse_args().run)
    for page in PAGES:
        page.write_text(filled(page))
    chart(ROOT / "docs" / "traffic.png")
