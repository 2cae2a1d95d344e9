"""`TRITON_INTERPRET=1 python -m benchmarks.counted`: traffic, launches and memory, beside eager.

Traffic is counted on the interpreter at a small batch, planned for a card that this batch
fills. Launches and memory are counted at the full batch, on meta tensors.
"""

import contextlib
import json
import math
import sys
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from tqdm import tqdm

import kdkernels
from kdkernels.kernels.runtime import tuning
from tools.traffic import Traffic, count_traffic, without_launches

from .cases import Case, Loss, step, suite


def steady_traffic(loss: Loss, layers: Any) -> Traffic:
    """One step on the interpreter, once the loss weight has held for two."""
    # On a GPU no sign is checked, which here would read the variance once more.
    with (
        kdkernels.backend("triton"),
        mock.patch("kdkernels.core.backends.host_can_read", return_value=False),
    ):
        for _ in range(2):
            # The guess does not depend on the batch or the positions, so a corner sets it.
            step(loss, [tuple(_corner(x) for x in layer) for layer in layers])
        with count_traffic() as traffic:
            step(loss, layers)
    return traffic


def _corner(x: torch.Tensor) -> torch.Tensor:
    per_channel = x.ndim == 3 and x.shape[1:] == (1, 1)
    index = (slice(2), slice(None), *[slice(2)] * (x.ndim - 2))
    return x if per_channel else x.detach()[index].requires_grad_(x.requires_grad)


def count(case: Case) -> dict[str, Any]:
    contenders, layers = case.contenders("meta"), case.inputs("meta")
    ours, row = contenders["ours functional"], {}
    for name, loss in (("ours", ours), ("eager", contenders["eager"])):
        for _ in range(2):  # the first makes the table of guesses
            with (
                count_traffic() as traffic,
                without_launches(traffic) if name == "ours" else contextlib.nullcontext(),
            ):
                step(loss, layers)
        row[name] = {
            "maps": traffic.bytes / case.map_bytes(),
            "launches": traffic.launches,
            "peak_maps": traffic.peak_bytes / case.map_bytes(),
        }
    batch, reread = case.subject.counted_batch, case.subject.rereads
    small = replace(case, most_elements=batch * max(math.prod(shape[1:]) for shape in case.sizes()))
    with tuning.force(tuning.Settings(multiprocessors=1, tile=2**15)):
        traffic = steady_traffic(ours, small.inputs("cpu"))
    row["ours"]["maps"] = (traffic.distinct_bytes if reread else traffic.bytes) / small.map_bytes()
    return {"case": case.name, "floor": case.subject.floor_maps, **row}


def main() -> None:
    cases = list(suite("main", torch.bfloat16, math.inf))
    json.dump([count(case) for case in tqdm(cases)], sys.stdout, indent=1)


if __name__ == "__main__":
    main()
