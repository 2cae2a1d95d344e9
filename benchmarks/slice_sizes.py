"""`python -m benchmarks.slice_sizes FILE`: time whole steps at several sizes of a slice."""

import argparse
from pathlib import Path
from unittest import mock

from kdkernels.core import slicing

from . import steps, timing

WHOLE = 2**20
MEBIBYTES = {"cpu": (8, 32, 128, WHOLE), "cuda": (64, 128, 256, 512, WHOLE)}[timing.DEVICE]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    file = parser.parse_args().file
    for recipe in steps.MAIN[:3]:
        step = steps.training_step(recipe, True, False, *steps.SIZE)
        for size in MEBIBYTES:
            with mock.patch.dict(slicing.BUDGETS, dict.fromkeys(slicing.BUDGETS, size * 2**20)):
                timed = timing.round_of([step])
                times = [round(1e6 * timing.seconds(timed)) for _ in range(5)]
                peak = timing.peak_bytes(step)
            timing.record(file, case=recipe, slice_mib=size, microseconds=times, peak_bytes=peak)
            print(
                f"{recipe:16} {size:8} MiB {min(times):10} µs {peak / 2**30:6.2f} GiB", flush=True
            )


if __name__ == "__main__":
    main()
