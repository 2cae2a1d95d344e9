"""`TRITON_INTERPRET=1 python -m benchmarks.counted`: traffic, launches and memory of each loss.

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
from torch.utils.flop_counter import FlopCounterMode
from tqdm import tqdm

import kdkernels
from kdkernels.kernels.runtime import interpreter, tuning
from tools import inductor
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


def _inductor(loss: Loss, layers: Any) -> inductor.Schedule:
    each = len(layers[0])

    def flat(*tensors: torch.Tensor) -> torch.Tensor:
        return loss([tensors[k : k + each] for k in range(0, len(tensors), each)])

    return inductor.inductor_traffic(flat, [x for layer in layers for x in layer])


def _on_the_interpreter(case: Case) -> dict[str, float]:
    batch, flops = case.subject.counted_batch, []
    small = replace(case, most_elements=batch * max(math.prod(shape[1:]) for shape in case.sizes()))
    loss, size = case.contenders("cpu")["ours functional"], small.map_bytes()

    def dot(original: Any, replaced: Any, a: Any, b: Any, *rest: Any) -> Any:
        parts = 3 if a.dtype.scalar.is_fp32() else 1
        flops.append(2 * parts * a.data.size * b.data.shape[-1])
        return original(replaced, a, b, *rest)

    with tuning.force(tuning.Settings(multiprocessors=1, tile=2**15, few_samples=1)):
        traffic = steady_traffic(loss, small.inputs("cpu"))
        # This takes the operators that a compiled graph would call.
        with (
            mock.patch("kdkernels.core.backends.PLAIN", ()),
            kdkernels.backend("triton"),
        ):
            layers = small.inputs("cpu")
            with count_traffic() as compiled, interpreter.wrapped(interpreter, "_dot", dot):
                step(loss, layers)
    return {
        "maps": traffic.distinct_bytes / size,
        "compiled_maps": compiled.distinct_bytes / size,
        "cache_maps": traffic.bytes / size,
        "gflop": sum(flops) * case.map_bytes() / size / 1e9,
    }


def count(case: Case) -> dict[str, Any]:
    contenders, layers, size = case.contenders("meta"), case.inputs("meta"), case.map_bytes()
    row: dict[str, Any] = {"case": case.name, "floor": case.subject.floor_maps, "map_bytes": size}
    for name, loss in (("ours", contenders["ours functional"]), ("eager", contenders["eager"])):
        for _ in range(2):  # the first makes the table of guesses
            with (
                count_traffic() as traffic,
                without_launches(traffic) if name == "ours" else contextlib.nullcontext(),
            ):
                step(loss, layers)
        row[name] = {
            "maps": traffic.bytes / size,
            "launches": traffic.launches,
            "peak_maps": traffic.peak_bytes / size,
        }
    row["ours"] |= _on_the_interpreter(case)
    for name, rival in (("inductor", "eager"), ("cublas", "bmm")):
        if rival in contenders:
            found = _inductor(contenders[rival], layers)
            with FlopCounterMode(display=False) as flops:
                step(contenders[rival], layers)
            counts = found.bytes / size, found.kernels, flops.get_total_flops() / 1e9
            row[name] = dict(zip(("maps", "launches", "gflop"), counts, strict=True))
    return row


def main() -> None:
    cases = list(suite("main", torch.bfloat16, math.inf))
    json.dump([count(case) for case in tqdm(cases)], sys.stdout, indent=1)


if __name__ == "__main__":
    main()
