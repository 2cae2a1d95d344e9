"""The command line: `python -m kdkernels demo` and `python -m kdkernels check`."""

import argparse
import os
import sys

import torch

from .cli import check
from .cli.demo import experiment


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m kdkernels")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="print each kernel's error against float64 on this machine")
    demo = commands.add_parser("demo", help="distil a small Fashion-MNIST model")
    demo.add_argument("--seeds", type=int, nargs="+", default=[0], help="students to average")
    demo.add_argument("--steps", type=_positive, default=300, help="of each student")
    demo.add_argument("--teacher-steps", type=_positive, default=1500)
    demo.add_argument("--variances", action="store_true", help="add fixed and per-element VID")
    options = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported, later
    if options.command == "check":
        return 0 if check.run(device) else 1
    steps = options.teacher_steps, options.steps
    experiment.run(device, options.seeds, *steps, options.variances)
    return 0


if __name__ == "__main__":
    sys.exit(main())
