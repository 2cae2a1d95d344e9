"""`python -m benchmarks.language FILE`: a language model's last layer and its KD, beside the peers.

The sizes are those of Qwen2.5 1.5B teaching 0.5B. Each contender runs in a process of its own,
whose peak memory is read beyond the inputs and the gradients. Liger and TRL run if installed.
"""

import argparse
import importlib.util
import multiprocessing
import re
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor

from kdkernels import LazyLogits
from kdkernels.functional import kd_loss

from . import report, timing

CLASSES, WIDTHS = 151936, (896, 1536)
ON_GPU = timing.DEVICE == "cuda"
Loss = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, float], Tensor]


class Case(NamedTuple):
    tokens: int = 8192 if ON_GPU else 1024
    beta: float = 0.0
    masked: float = 0.0


_FEWER = 8192 if ON_GPU else 256
CASES = [Case(), Case(masked=0.6), Case(_FEWER, beta=0.5), Case(_FEWER, beta=1.0)]


def ours(
    hidden: Tensor, weight: Tensor, theirs: Tensor, their_weight: Tensor, mask: Tensor, beta: float
) -> Tensor:
    sides = LazyLogits(hidden, weight), LazyLogits(theirs, their_weight)
    return kd_loss(*sides, 1.0, beta=beta, weight=mask)


def formula(
    hidden: Tensor, weight: Tensor, theirs: Tensor, their_weight: Tensor, mask: Tensor, beta: float
) -> Tensor:
    def kl(log_p: Tensor, log_m: Tensor) -> Tensor:
        return F.kl_div(log_m, log_p, reduction="none", log_target=True).sum(1)

    log_r, log_q = [
        F.linear(x, w).float().log_softmax(1) for x, w in ((hidden, weight), (theirs, their_weight))
    ]
    if beta in (0, 1):
        rows = kl(log_r, log_q) if beta else kl(log_q, log_r)
    else:
        log_m = torch.lerp(log_r.exp(), log_q.exp(), beta).log()
        rows = beta * kl(log_q, log_m) + (1 - beta) * kl(log_r, log_m)
    return (rows * mask).sum() / mask.sum()


def _liger(rows: int | None) -> Loss:
    """Its compiled chunks of that many rows, or with None its Triton JSD."""

    def loss(
        hidden: Tensor,
        weight: Tensor,
        theirs: Tensor,
        their_weight: Tensor,
        mask: Tensor,
        beta: float,
    ) -> Tensor:
        if rows is None:
            from liger_kernel.transformers import LigerFusedLinearJSD

            module = LigerFusedLinearJSD(jsd_beta=beta)
        else:
            from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

            module = LigerFusedLinearJSDLoss(0.0, 1.0, beta, chunk_size=rows)
        return module(hidden, weight, theirs, their_weight, torch.where(mask, 0, -100))

    return loss


def _trl(
    hidden: Tensor, weight: Tensor, theirs: Tensor, their_weight: Tensor, mask: Tensor, beta: float
) -> Tensor:
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    return _chunked_divergence_loss(
        hidden[None], theirs[None], weight, their_weight, mask[None], beta
    )[0]


def contenders() -> dict[str, Loss]:
    found: dict[str, Loss] = {"ours": ours, "eager": formula, "compile": formula}
    if importlib.util.find_spec("liger_kernel"):
        found |= {
            f"liger {rows}": _liger(rows) for rows in ((1024, 2048) if ON_GPU else (64, 256, 1024))
        }
        found |= {"liger triton": _liger(None)} if ON_GPU else {}
    return found | ({"trl": _trl} if importlib.util.find_spec("trl") else {})


def inputs(case: Case, device: str, dtype: torch.dtype) -> list[Tensor]:
    torch.manual_seed(0)
    made = []
    for width in WIDTHS:
        made.append(torch.randn(case.tokens, width, device=device, dtype=dtype))
        made.append(torch.randn(CLASSES, width, device=device, dtype=dtype).mul_(2 * width**-0.5))
    mask = torch.randperm(case.tokens, device=device) >= case.masked * case.tokens
    return [made[0].requires_grad_(), made[1].requires_grad_(), *made[2:], mask]


def _peak_bytes(step: timing.Step) -> int:
    """On a CPU, of the process: a compiled graph's allocations pass through no operator."""
    if ON_GPU:
        return timing.peak_bytes(step)

    def status(name: str) -> int:
        return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    step()
    return status("VmHWM") - before


def measure(case: Case, name: str) -> dict[str, Any]:
    given = inputs(case, timing.DEVICE, torch.bfloat16 if ON_GPU else torch.float32)
    loss = torch.compile(formula, dynamic=False) if name == "compile" else contenders()[name]

    def step(loss: Any = loss) -> list[Tensor]:
        value = loss(*given, case.beta)
        results = [value.detach(), *torch.autograd.grad(value / 2, given[:2])]
        timing.synchronise()
        return results

    pairs = zip(step(), step(ours), strict=True)
    difference = max(
        ((x.double() - y.double()).norm() / y.double().norm()).item() for x, y in pairs
    )
    del pairs
    seconds: list[float] = []
    peak = (
        _peak_bytes(lambda: seconds.append(timing.seconds(step)))
        - given[0].nbytes
        - given[1].nbytes
    )
    # Ours takes turns with each contender, so that a machine's drift meets both.
    beside = seconds if name == "ours" else [timing.seconds(lambda: step(ours))]
    while len(seconds) < 7 and sum(seconds) < 20:
        seconds.append(timing.seconds(step))
        if name != "ours":
            beside.append(timing.seconds(lambda: step(ours)))
    times = {"seconds": seconds, "ours_seconds": beside}
    rounded = {key: [round(x, 4) for x in each] for key, each in times.items()}
    return rounded | {"peak_bytes": peak, "difference": difference}


def table(path: Path) -> str:
    machine, *results = report.rows(path)
    rows = [
        (
            *x["case"],
            x["contender"],
            (seconds := statistics.median(x["seconds"])),
            seconds / statistics.median(x["ours_seconds"]),
            x["peak_bytes"] / 2**30,
            x["difference"],
        )
        for x in results
    ]
    headers = *Case._fields, "contender", "seconds", "over ours", "GiB", "difference from ours"
    formats = "", "g", ".0%", "", ".3g", ".2f", ".2f", ".0e"
    return f"{report.describe(machine)}\n\n{tabulate(rows, headers, 'github', floatfmt=formats)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), help="by number")
    options = parser.parse_args()
    done = [(row["case"], row["contender"]) for row in report.rows(options.file)[1:]]
    for case in [CASES[k] for k in options.cases]:
        for name in contenders():
            if (list(case), name) not in done:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    row = process.submit(measure, case, name).result()
                timing.record(options.file, case=case, contender=name, **row)
    print(table(options.file))


if __name__ == "__main__":
    main()
