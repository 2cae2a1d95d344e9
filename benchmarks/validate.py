"""`python -m benchmarks.validate`: correctness, then benchmarks, then a sweep of the settings.

Each stage has a time limit, and together they stay under eight minutes. Raw results are
written as they come. Without a GPU it runs at tiny sizes, which shows only that it runs.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from . import report, timing


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/validate"))
    out, tiny = parser.parse_args().out, timing.DEVICE == "cpu"
    out.mkdir(parents=True, exist_ok=True)
    speed, workers = out / "speed.jsonl", f"-n{min(os.cpu_count() or 1, 12)}"
    contract = ["tests/test_contract_on_gpu.py", "tests/test_contract.py"]
    chosen = (
        "(on_gpu and not elements and not compile) or (upstream and kd)"
        if tiny
        else "(on_gpu and not elements and not compile) or upstream"
    )
    sizes = ["--suite=tiny", "--no-compile"] if tiny else []
    stages = [
        ("check", 80, ["kdkernels", "check"]),
        ("contract", 80, ["pytest", "-q", "-n0" if tiny else workers, *contract, "-k", chosen]),
        (
            "speed",
            230,
            ["pytest", "-q", "benchmarks", "--benchmark-quiet", f"--results={speed}", *sizes],
        ),
        ("sweep", 80, ["benchmarks.sweep", str(out / "sweep.jsonl"), *["--tiny"] * tiny]),
    ]
    unfinished = []
    for name, limit, command in stages:
        interpret = {"TRITON_INTERPRET": "1"} if tiny and name == "sweep" else {}
        start, log = time.monotonic(), out / f"{name}.log"
        with log.open("w") as file:
            try:
                status = subprocess.run(
                    [sys.executable, "-m", *command],
                    stdout=file,
                    stderr=subprocess.STDOUT,
                    env=os.environ | interpret,
                    timeout=None if tiny else limit,
                ).returncode
                outcome = "FAILED" if status else "done"
            except subprocess.TimeoutExpired:
                outcome = "ran out of time; what it compiled is cached, so run this again"
        print(f"{name}: {outcome} ({time.monotonic() - start:.0f} s, {log})", flush=True)
        unfinished += [name] * (outcome != "done")
        if outcome == "FAILED" and name in ("check", "contract"):
            return 1  # the time of a wrong kernel means nothing
    if speed.exists():
        print(report.table(speed))
    return 1 if unfinished else 0


if __name__ == "__main__":
    sys.exit(main())
