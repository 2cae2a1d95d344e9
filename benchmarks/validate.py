"""`make validate`: test and time the kernels on a GPU, with the most telling results first.

It installs nothing, writes each result as it comes, and stops when its minutes are spent. Run it
again to go on. Results go to a folder named after the source, so a change starts a new one.
Without a GPU it runs at tiny sizes, which shows only that it runs.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from kdkernels.core.operators import source_digest

from . import ledger, report, timing


class Stage(NamedTuple):
    name: str
    command: list[str]  # for `python -m`
    preparation: bool = False  # only fills the compilers' caches, so it may fail


def stages(folder: Path, tiny: bool) -> list[Stage]:
    cores = len(os.sched_getaffinity(0))

    def tests(name: str, *arguments: str, workers: int = 12, preparation: bool = False) -> Stage:
        plugin = "-pbenchmarks.ledger", f"--ledger={folder / 'tests.jsonl'}", f"--stage={name}"
        parallel = f"-n{min(cores, workers) if workers > 1 and not tiny else 0}"
        return Stage(
            name, ["pytest", "-q", "--tb=short", parallel, *plugin, *arguments], preparation
        )

    def timed(name: str, *options: str) -> list[Stage]:
        options = "benchmarks", "--benchmark-quiet", f"--results={folder / 'speed.jsonl'}", *options
        warm = tests(f"compile for {name}", *options, "--warm", preparation=True)
        return [*[warm] * (not tiny), tests(name, *options, workers=1)]

    check, on_gpu = "tests/cli/test_check.py", "tests/contract/test_on_gpu.py"
    if tiny:
        return [
            tests("accuracy", check, "-k", "test_case and kd_loss"),
            *timed("headline speed", "--suite=tiny", "--no-compile", "-k", "test_loss and kd"),
            Stage("settings", ["benchmarks.sweep", str(folder / "sweep.jsonl"), "--tiny"]),
        ]
    return [
        tests("accuracy", check),
        *timed("headline speed", "--suite=headline"),
        tests("graphs and streams", on_gpu, "-k", "not past_the_limits"),
        tests("past 2**31 elements", on_gpu, "-k", "past_the_limits", workers=1),
        *timed("other speed", "--suite=rest"),
        Stage("cold start", ["benchmarks.cold_start", str(folder / "cold.jsonl")]),
        tests("real shapes", "tests/kernels/test_compiled_values.py"),
        tests("contract", "tests/contract", "tests/losses", "-m", "not gpu", "-k", "not torch"),
        Stage("settings", ["benchmarks.sweep", str(folder / "sweep.jsonl")]),
        Stage("slice sizes", ["benchmarks.slice_sizes", str(folder / "slices.jsonl")]),
    ]


def run(stage: Stage, folder: Path, seconds: float) -> int | None:
    """Return its exit status, or None if the time ran out."""
    interpret = {"TRITON_INTERPRET": "1"} if timing.DEVICE == "cpu" else {}
    with (folder / "log.txt").open("a") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", *stage.command],
            stdout=log,
            stderr=log,
            env=os.environ | interpret,
            start_new_session=True,
        )
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers, which hold the card


def main() -> int:
    """Exit with 0 if all passed, 1 if anything failed, and 2 if there is more to run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/validate"))
    parser.add_argument("--minutes", type=float, default=9)
    options = parser.parse_args()
    end, folder = time.monotonic() + 60 * options.minutes, options.out / source_digest()
    folder.mkdir(parents=True, exist_ok=True)
    outcomes, verdicts = folder / "tests.jsonl", {}
    for stage in stages(folder, tiny=timing.DEVICE == "cpu"):
        finished = ledger.read(outcomes, stage.name).get(ledger.FINISHED)
        if finished != "passed" and time.monotonic() < end:
            status = run(stage, folder, end - time.monotonic())
            # pytest ends with 5 when an earlier run has left it nothing to do.
            passed = status in (0, 5) or stage.preparation
            outcome = "unfinished" if status is None else "passed" if passed else "failed"
            ledger.write(outcomes, stage.name, ledger.FINISHED, outcome)
        if not stage.preparation:
            verdicts[stage.name] = ledger.verdict(outcomes, stage.name)
            print(f"{stage.name}: {verdicts[stage.name]}", flush=True)
    if (folder / "speed.jsonl").exists():
        print(f"\n{report.table(folder / 'speed.jsonl')}")
    states = {verdict.split()[0] for verdict in verdicts.values()}
    print(f"\nThe results are in {folder}.{' Run this again to go on.' * ('unfinished' in states)}")
    return 1 if "FAILED" in states else 2 if "unfinished" in states else 0


if __name__ == "__main__":
    sys.exit(main())
