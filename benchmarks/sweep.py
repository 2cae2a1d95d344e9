"""`python -m benchmarks.sweep FILE`: time each launch setting's alternatives, one at a time."""

import argparse
import functools
from pathlib import Path

import torch

import kdkernels
from kdkernels.kernels.runtime import tuning

from . import report, timing
from .cases import Case, ours, step

STREAMING = [("vid-channel", "resnet50"), ("vid-element", "resnet50"), ("attention", "resnet50")]
GRAMS = [("gram", f"stage{k}") for k in range(1, 5)]
LOGITS = [("kd", "4096x30522"), ("kd", "1024x262144")]
SWEEPS = [
    ("programs_per_multiprocessor", [4, 8, 32], STREAMING + LOGITS),
    ("stages", [2, 3], STREAMING[:1] + LOGITS),
    ("tile", [1024, 4096], STREAMING),
    ("warps", [2, 8], STREAMING),
    ("long_row_tile", [4096, 16384], LOGITS),
    ("long_row_warps", [8, 32], LOGITS),
    ("gram_stages", [2, 4], GRAMS),
    ("gram_tile", [64], GRAMS),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--tiny", action="store_true", help="small shapes, to try the script")
    options = parser.parse_args()
    done = [(row["case"], row["change"]) for row in report.rows(options.file)[1:]]
    default = tuning.settings_for(torch.empty(0, device=timing.DEVICE).device)
    for loss, shapes in (STREAMING + GRAMS + LOGITS)[: 1 if options.tiny else None]:
        changes = [
            {name: value} for name, values, on in SWEEPS if (loss, shapes) in on for value in values
        ]
        case = Case(loss, ("7x1001" if loss == "kd" else "1x24x13x17") if options.tiny else shapes)
        run = functools.partial(step, ours(loss), case.inputs(timing.DEVICE))
        for change in [{}, *changes[: 1 if options.tiny else None]]:
            if (case.name, change) in done:
                continue
            with kdkernels.backend("triton"), tuning.force(default._replace(**change)):
                timed = timing.round_of([run], graph=timing.DEVICE == "cuda")
                times = [1e6 * timing.seconds(timed) for _ in range(1 if options.tiny else 10)]
            timing.record(options.file, case=case.name, change=change, microseconds=times)
            print(f"{case.name:32} {change or 'default'!s:40} {min(times):10.0f} µs", flush=True)


if __name__ == "__main__":
    main()
