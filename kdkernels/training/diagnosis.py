"""Measures what each term contributes to the student's gradient."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor, nn

from . import distributed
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


Observe = Callable[[Callable[[Batch], Any]], Any]  # runs the models, and calls that on the batch


def examine(
    terms: Mapping[str, Term],
    student: nn.Module,
    observe: Observe,
    undisturbed: Callable[[], AbstractContextManager[None]],
) -> list[Finding]:
    def look(batch: Batch) -> tuple[dict[str, Tensor], dict[str, tuple[float, float]], Any]:
        values = {name: term(batch) for name, term in terms.items()}
        vids = {name: term for name, term in terms.items() if isinstance(term, VID)}
        ranges = {name: term.variance_range(batch) for name, term in vids.items()}
        return values, ranges, batch.student_output

    def gradients(name: str, scale: float) -> Sequence[Tensor]:
        if not distributed.is_sharded(student):
            scaled = values[name] * scale
            return torch.autograd.grad(scaled, trained, retain_graph=True, materialize_grads=True)
        # FSDP gives gradients only through `backward`, and only once for each forward.
        held = {
            each: each.grad for module in (student, *terms.values()) for each in module.parameters()
        }
        try:
            for each in held:
                each.grad = None
            with undisturbed():
                fresh, _, output = observe(look)
                distributed.reaching(fresh[name] * scale, output).backward()
            return [each.grad for each in trained if each.grad is not None]
        finally:
            for each, grad in held.items():
                each.grad = grad

    with torch.enable_grad():
        with undisturbed():
            values, ranges, _ = observe(look)
        trained = [each for each in student.parameters() if each.requires_grad]
        weights = {name: float(current(term.weight)) for name, term in terms.items()}
        norms = dict.fromkeys(terms, 0.0)
        for name in [name for name in terms if trained and values[name].requires_grad]:
            norms[name] = abs(weights[name]) * _norm(functools.partial(gradients, name))
    total = sum(norm for norm in norms.values() if math.isfinite(norm))
    findings = []
    for name, term in terms.items():
        value, share = values[name].item(), norms[name] / (total or 1)
        variance, at_floor = None, False
        if isinstance(term, VID):
            variance = ranges[name]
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


def _norm(gradients: Callable[[float], Sequence[Tensor]]) -> float:
    # As GradScaler does: the largest scale at which float16 gradients do not overflow.
    for scale in (2.0**16, 2.0**8, 1.0):
        norms = [(x.to_dense() if x.is_sparse else x).float().norm() for x in gradients(scale)]
        whole = [x.full_tensor() if hasattr(x, "device_mesh") else x for x in norms]
        norm = math.hypot(*[each.item() for each in whole]) / scale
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
