"""Measures what each term contributes to the student's gradient."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor, nn

from .schedules import current
from .terms.base import Batch, Term
from .terms.vid import VID

IDLE_SHARE, DROWNING_SHARE = 1e-3, 0.99


class Finding(NamedTuple):
    term: str
    value: float
    weight: float
    share: float  # its weighted gradient's norm, over the sum of all the terms' norms
    variance: tuple[float, float] | None
    verdict: str


def examine(terms: Mapping[str, Term], student: nn.Module, batch: Batch) -> list[Finding]:
    parameters = [each for each in student.parameters() if each.requires_grad]
    values = {name: term(batch) for name, term in terms.items()}
    weights = {name: float(current(term.weight)) for name, term in terms.items()}
    norms = {name: abs(weights[name]) * _gradient_norm(values[name], parameters) for name in terms}
    total = sum(norm for norm in norms.values() if math.isfinite(norm))
    findings = []
    for name, term in terms.items():
        value, share = values[name].item(), norms[name] / (total or 1)
        variance, at_floor = None, False
        if isinstance(term, VID):
            variance = term.variance_range(batch)
            at_floor = variance[0] < 1.1 * term.floor
        verdicts = {
            "is not finite": not math.isfinite(value + share),
            "does nothing": share < IDLE_SHARE,
            "drowns the rest": DROWNING_SHARE < share <= 1 and len(terms) > 1,
            "has a variance at its floor": at_floor,
        }
        verdict = ", ".join(text for text, holds in verdicts.items() if holds)
        findings.append(Finding(name, value, weights[name], share, variance, verdict))
    return findings


def _gradient_norm(value: Tensor, parameters: list[nn.Parameter]) -> float:
    if not (value.requires_grad and parameters):
        return 0.0
    # As GradScaler does: the largest scale at which float16 gradients do not overflow.
    for scale in (2.0**16, 2.0**8, 1.0):
        scaled = value * scale
        grads = torch.autograd.grad(scaled, parameters, retain_graph=True, materialize_grads=True)
        norm = nn.utils.get_total_norm([grad.to_dense().float() for grad in grads]).item() / scale
        if math.isfinite(norm):
            break
    return norm


def table(findings: list[Finding]) -> str:
    rows = []
    for term, value, weight, share, variance, verdict in findings:
        spread = "{:.3g} to {:.3g}".format(*variance) if variance else ""
        rows.append((term, f"{value:.4g}", f"{weight:.4g}", f"{share:.2%}", spread, verdict))
    headers = "term", "value", "weight", "share of gradient", "variance", ""
    return tabulate(rows, headers, disable_numparse=True)
