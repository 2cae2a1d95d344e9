"""Bytes, launches and memory, counted from the code as it runs."""

import math
from unittest import mock

import pytest
import torch

import kdkernels
from benchmarks.cases import Case, ours, step
from benchmarks.counted import steady_traffic
from kdkernels import functional
from kdkernels.kernels.runtime import launch, tuning
from tests.support import LAYOUTS, assert_same_bits, learned, signed
from tools.inductor import inductor_traffic
from tools.traffic import count_traffic, without_launches

pytestmark = pytest.mark.interpreter
STAGES = [(32, 8, 16, 8), (32, 8, 8, 8), (32, 8, 14, 14), (32, 16, 7, 7)]


def vid_layers(per_channel, layout="contiguous", shapes=STAGES):
    def make(*shape):
        return LAYOUTS[layout](signed(*shape, dtype=torch.bfloat16))

    return [
        (
            learned(make(*shape)),
            learned(signed(shape[1], 1, 1) if per_channel else make(*shape)),
            make(*shape),
        )
        for shape in shapes
    ]


def maps(count, layers):
    return count / sum(layer[0].nbytes for layer in layers)


@pytest.mark.parametrize(("per_channel", "most"), [(False, 5.2), (True, 3.3)])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "chunk"])
def test_vid_in_steady_training(per_channel, most, layout):
    layers = vid_layers(per_channel, layout)
    traffic = steady_traffic(ours("vid-element"), layers)
    assert math.floor(most) <= maps(traffic.bytes, layers) <= most
    assert traffic.launches == 3


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_weight_that_keeps_changing_costs_two_passes_and_no_bit(per_channel, kernels):
    layers = vid_layers(per_channel, shapes=STAGES[1:2])
    inputs = layers[0][:2]

    def run(weight):
        with count_traffic() as traffic:
            loss = functional.vid_loss(*layers[0])
            results = loss, *torch.autograd.grad(loss, inputs, torch.tensor(weight))
        return results, traffic

    changing = [run(weight) for weight in (0.1, 0.2, 0.3)][-1]
    steady = [run(0.3) for _ in range(2)][-1]
    assert_same_bits(changing[0], steady[0])
    reads = 2 if per_channel else 3
    assert maps(changing[1].bytes - steady[1].bytes, layers) == pytest.approx(reads, abs=0.2)


def test_a_packed_head_is_read_and_differentiated_in_place():
    layers = [(learned(signed(8, 32, 7, 7)), signed(8, 16, 7, 7))]
    traffic = steady_traffic(lambda layers: functional.packed_vid_loss(*layers[0]), layers)
    assert traffic.bytes / layers[0][1].nbytes < 5.1


@pytest.mark.parametrize(("classes", "most"), [(1000, 3.05), (9000, 5.05)])
def test_kd(classes, most):
    layers = [(learned(signed(8, classes)), signed(8, classes))]
    assert 3 <= maps(steady_traffic(ours("kd"), layers).bytes, layers) <= most


@pytest.mark.parametrize(
    ("loss", "shape", "most"),
    [
        ("gram", (2, 32, 512), 4.2),
        ("gram", (2, 2048, 16), 5.2),
        ("gram-attention", (2, 32, 1024), 4.6),
        ("gram-attention", (2, 2048, 16), 7.2),
        ("attention", (2, 256, 64), 4.3),
        ("nst", (2, 32, 1024), 5.4),
        ("nst", (2, 128, 64), 6.3),
        ("similarity", (16, 16, 256), 4.2),
    ],
)
def test_the_losses_with_two_passes(loss, shape, most):
    layers = [(learned(signed(*shape, dtype=torch.bfloat16)), signed(*shape, dtype=torch.bfloat16))]
    with tuning.force(tuning.Settings(multiprocessors=1)):
        assert maps(steady_traffic(ours(loss), layers).distinct_bytes, layers) <= most


def test_inductor_traffic_is_read_without_a_gpu():
    """Forward reads three maps. Backward reads them again, and writes two."""
    case = Case("vid-element", "stage2")
    found = inductor_traffic(case.subject.formula, case.inputs("meta")[0])
    assert found.bytes / case.map_bytes() == pytest.approx(8, abs=0.01)


@pytest.mark.parametrize(
    ("loss", "most"), [("vid-element", 3), ("vid-channel", 3), ("gram", 3), ("attention", 4)]
)
def test_launches_for_all_cifar_layers(loss, most):
    with without_launches() as traffic:
        step(ours(loss), Case(loss, "cifar").inputs("meta"))
    assert traffic.launches <= most


@pytest.mark.parametrize("loss", ["gram", "gram-attention"])
@pytest.mark.parametrize("name", ["triton", "torch"])
def test_no_channel_matrix_at_2048_by_7_by_7(loss, name):
    layers = Case(loss, "stage4", torch.float32).inputs("meta")
    with count_traffic() as traffic, without_launches(traffic), kdkernels.backend(name):
        step(ours(loss), layers)
    assert traffic.peak_bytes / 256 < 2048**2 * 4 / 3


@pytest.mark.parametrize("name", ["triton", "torch"])
def test_nst_and_fsp_broadcast_no_product(name):
    for loss in ("nst", "fsp"):
        layers = Case(loss, "stage1", torch.float32).inputs("meta")
        with count_traffic() as traffic, without_launches(traffic), kdkernels.backend(name):
            step(ours(loss), layers)
        assert maps(traffic.peak_bytes, layers) < 20  # the peers' is over 256


@pytest.mark.parametrize(
    "loss", ["vid-element", "vid-channel", "gram", "gram-attention", "attention", "nst"]
)
def test_batch_16_fills_an_h100(loss):
    for stage in range(1, 5):
        case = Case(loss, f"stage{stage}")
        layers = [
            tuple(
                learned(x[:16]) if k == 0 else x[:16] if x.ndim == 4 else x
                for k, x in enumerate(case.inputs("meta")[0])
            )
        ]
        with without_launches() as forward:
            value = ours(loss)(layers)
        with without_launches() as backward:
            value.backward()
        assert min(forward.grids[0], backward.grids[0])[0] >= 132, case.name


@pytest.mark.parametrize("loss", ["gram", "gram-attention", "attention", "nst", "fsp"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_graph_runs_forward_once(loss, dynamic):
    layers = Case(loss, "7x96x13x17", most_elements=0).inputs("cpu")
    torch.compiler.reset()
    compiled = torch.compile(ours(loss), fullgraph=True, dynamic=dynamic, backend="aot_eager")

    def run(function):
        with (
            kdkernels.backend("triton"),
            mock.patch.object(launch, "_launch", wraps=launch._launch) as spy,
        ):
            return step(function, layers), sum(not x.kwargs for x in spy.call_args_list)

    (want, launches), (got, compiled_launches) = run(ours(loss)), run(compiled)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        copied, more = run(compiled)  # a copy loses the scratch
    assert launches == compiled_launches < more
    assert_same_bits(got, want)
    assert_same_bits(copied, want)
