"""`peer_values.json` holds losses and gradients that the peers' own code computed in float64.

A tensor there is `shift + scale * sin(k + 0.37 i + 0.011 i²)` over its flat index. A gradient
is given by its norm, and by its inner product with such a tensor of k = 99.
"""

import functools
import json
import math
from pathlib import Path

import pytest
import torch

import kdkernels
from kdkernels.compat import repdistiller, zoo
from tests.support import DEVICE

CASES = json.loads(Path(__file__).with_name("peer_values.json").read_text())


def wave(shape, k, scale=1.0, shift=0.0, relu=False):
    i = torch.arange(math.prod(shape), dtype=torch.float64, device=DEVICE)
    values = (shift + scale * torch.sin(k + 0.37 * i + 0.011 * i * i)).view(shape)
    return values.relu() if relu else values


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float64, 1e-9), (torch.float32, 1e-5)])
def test_the_peers_numbers(case, dtype, bound, backend):
    named = {}
    if case["peer"] == "blog":
        loss = functools.partial(kdkernels.functional.distillation_loss, **case["args"])
    else:
        home = {"repdistiller": repdistiller, "zoo": zoo, "torch": kdkernels}[case["peer"]]
        loss = getattr(home, case["class"])(**case["args"]).to(DEVICE, dtype)
        loss.load_state_dict({key: wave(**spec) for key, spec in case.get("params", {}).items()})
        named.update(loss.named_parameters())

    def build(name, spec):
        if isinstance(spec, list):
            return [build(f"{name}.{k}", each) for k, each in enumerate(spec)]
        named[name] = wave(**spec).to(dtype).requires_grad_(name in case["grads"])
        return named[name]

    result = loss(*[build(str(k), spec) for k, spec in enumerate(case["call"])])
    assert isinstance(result, list) == (
        case["class"] in ("Attention", "NSTLoss", "Similarity", "FSP")
    )
    values = result if isinstance(result, list) else [result]
    assert {each.shape for each in values} == {(1,) if case["class"] == "Similarity" else ()}
    assert [each.item() for each in values] == pytest.approx(case["loss"], rel=bound, abs=0)
    sum(values).backward()
    for name, (norm, dot) in case["grads"].items():
        grad = named[name].grad.double()
        assert grad.norm().item() == pytest.approx(norm, rel=bound, abs=0)
        projected = (grad * wave(grad.shape, 99)).sum().item()
        assert projected == pytest.approx(dot, abs=bound * norm * math.sqrt(grad.numel()))
