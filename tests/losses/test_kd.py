import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st

import kdkernels
from kdkernels import reference
from kdkernels.functional import distillation_loss, gram_loss, kd_loss
from kdkernels.kernels.runtime import tuning
from tests.support import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    assert_accurate,
    assert_near,
    features,
    learned,
    signed,
)

SHORT_TILES = tuning.Settings(
    class_tile=32, long_row_tile=512, multiprocessors=1, programs_per_multiprocessor=2
)


def test_the_formula_on_known_numbers(backend):
    teacher = torch.tensor([[2 * math.log(3), 0]], device=DEVICE)  # 3/4 and 1/4 at T = 2
    want = 4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    assert kd_loss(torch.zeros_like(teacher), teacher, 2).item() == pytest.approx(want)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(64, 10), (5, 1001), (2, 30522)])
def test_class_counts(shape, dtype, backend):
    assert_accurate(
        "kd_loss", learned(signed(*shape, dtype=dtype) * 4), signed(*shape, dtype=dtype) * 4
    )


@pytest.mark.parametrize("classes", [262_144, 2**20 + 1])
def test_a_huge_vocabulary(classes, kernels):
    with tuning.force(tuning.Settings(long_row_tile=8192 if DEVICE == "cuda" else 2**17)):
        assert_accurate("kd_loss", learned(signed(1, classes) * 4), signed(1, classes) * 4)


@given(data=st.data())
def test_any_axis_layout_mask_and_labels(backend, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    rows = data.draw(st.lists(st.sampled_from([2, 3, 4]), min_size=1, max_size=2))
    dim, classes = data.draw(st.integers(0, len(rows))), data.draw(st.sampled_from([3, 16, 37]))
    dtype = data.draw(st.sampled_from([torch.float64, *DTYPES]))
    student, teacher = (
        LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](
            signed(*rows[:dim], classes, *rows[dim:], dtype=dtype) * 3
        )
        for _ in range(2)
    )
    labels = torch.randint(classes, rows, device=DEVICE).masked_fill(signed(*rows) > 0.5, -100)
    weights = signed(*rows).relu()
    options = {
        "dim": dim,
        "labels": data.draw(st.sampled_from([None, labels])),
        "weight": data.draw(st.sampled_from([None, weights, weights > 0, weights[0]])),
        "reduction": data.draw(st.sampled_from(["mean", "sum", "none"])),
        "kd_weight": 0.9,
        "ce_weight": 0.1,
    }
    teacher = teacher.detach().requires_grad_(data.draw(st.booleans()))
    with tuning.force(data.draw(st.sampled_from([SHORT_TILES, tuning.Settings()]))):
        assert_accurate("kd_loss", learned(student), teacher, 2.3, **options)


@pytest.mark.parametrize("dim", [1, 2])
def test_cross_entropy_in_the_same_call(dim, backend):
    student, teacher = signed(3, 5, 5), signed(3, 5, 5)
    labels = torch.randint(5, (3, 5), device=DEVICE).masked_fill(signed(3, 5) > 0, -100)
    got = kd_loss(student, teacher, dim=dim, labels=labels, kd_weight=0.9, ce_weight=0.1)
    hard = F.cross_entropy(student.movedim(dim, 1), labels)
    assert_near(got, 0.1 * hard + 0.9 * reference.kd_loss(student, teacher, dim=dim))
    unlabelled = kd_loss(student, teacher, dim=dim, labels=torch.full_like(labels, -100))
    assert_near(unlabelled, reference.kd_loss(student, teacher, dim=dim))


@pytest.mark.parametrize("absent", [-torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("temperature", [0.5, 4])
def test_classes_absent_on_both_sides(absent, temperature, backend):
    student, teacher = signed(3, 50) * 3, signed(3, 50) * 3
    want = reference.kd_loss(student[:, 40:].double(), teacher[:, 40:].double(), temperature)
    student[:, :40] = teacher[:, :40] = absent  # more than the whole first tile
    with tuning.force(SHORT_TILES):
        assert_near(kd_loss(student, teacher, temperature), want)
        assert_accurate("kd_loss", learned(student), learned(teacher), temperature)


def test_minus_infinity_on_one_side_or_in_a_whole_row(backend):
    student, teacher = signed(3, 9), signed(3, 9)
    teacher[0, 2:] = -torch.inf  # top-k logits
    student[1] = teacher[1] = -torch.inf
    assert_accurate("kd_loss", learned(student), teacher)
    assert kd_loss(student, teacher, reduction="none")[1] == 0
    assert kd_loss(teacher, student) == torch.inf


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("noise", [1e-1, 1e-2, 1e-4])
@pytest.mark.parametrize("classes", [10, 100])
def test_nearly_equal_logits(dtype, noise, classes, backend):
    teacher = signed(6, classes) * 4
    student, teacher = (teacher + noise * signed(6, classes)).to(dtype), teacher.to(dtype)
    with tuning.force(SHORT_TILES):
        assert_accurate("kd_loss", learned(student), teacher)
        assert (kd_loss(student, teacher, reduction="none") >= 0).all()


@pytest.mark.parametrize("lead", [6, 8, 10, 12])
@pytest.mark.parametrize("noise", [0.1, 0.3, 1])
def test_one_confident_row(lead, noise, backend):
    """As a real classifier's: the rounding of the top class dwarfs every other class."""
    teacher = signed(1, 1000).index_fill(1, torch.tensor([3], device=DEVICE), lead)
    assert_accurate("kd_loss", learned(teacher + noise * signed(1, 1000)), learned(teacher), 1)


def test_masked_rows_may_hold_nan_and_any_label(backend):
    student, teacher = signed(4, 8, 4), signed(4, 8, 4)
    mask, labels = signed(4, 4) > 0, torch.randint(8, (4, 4), device=DEVICE)
    spoiled = student.masked_fill(~mask[:, None], torch.nan)
    assert_accurate("kd_loss", learned(spoiled), teacher, dim=1, weight=mask, labels=labels)
    loss = kd_loss(spoiled.requires_grad_(), teacher, dim=1, weight=mask & False, labels=labels)
    assert loss.item() == 0
    assert not torch.autograd.grad(loss, spoiled)[0].any()


def test_a_label_that_is_no_class_is_nan_where_the_host_cannot_look(backend, unreadable):
    assert kd_loss(signed(2, 5), signed(2, 5), labels=torch.tensor([1, 5], device=DEVICE)).isnan()


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("option", ["temperature", "kd_weight", "ce_weight"])
def test_a_coefficient_held_in_a_tensor(option, learns, backend):
    held = {option: torch.tensor([2.5], device=DEVICE, requires_grad=learns)}
    logits, labels = (learned(signed(4, 9)), signed(4, 9)), torch.arange(4, device=DEVICE)
    assert_accurate("kd_loss", *logits, labels=labels, **held)
    want = reference.kd_loss(*logits, labels=labels, **{option: 2.5})
    assert_near(kd_loss(*logits, labels=labels, **held), want)


@pytest.mark.parametrize("name", ["triton", "torch"])
@pytest.mark.parametrize("kind", [float, np.float64, torch.tensor])
def test_changing_coefficients_keep_torch_compile_to_two_graphs(name, kind):
    torch.compiler.reset()
    compiled = torch.compile(kd_loss, fullgraph=True, backend="aot_eager")
    logits, labels = (learned(signed(4, 9)), signed(4, 9)), torch.arange(4, device=DEVICE)
    with kdkernels.backend(name):
        for step, value in enumerate([4.0, 3.5, 3.1, 2.2]):
            numbers = {"temperature": value, "kd_weight": value / 5, "ce_weight": 1 / value}
            given = {option: kind(number) for option, number in numbers.items()}
            with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
                got = compiled(*logits, labels=labels, **given)
            assert_near(got, reference.kd_loss(*logits, labels=labels, **numbers))


def test_distillation_loss_treats_each_sample_alone(backend):
    logits, maps = [signed(3, 10) for _ in range(2)], [features(3, 4, 5, 5) for _ in range(2)]
    got = distillation_loss(*logits, *([x] for x in maps))
    alone = [
        reference.distillation_loss(*(x[k : k + 1] for x in (*logits, *maps))) for k in range(3)
    ]
    assert_near(got, sum(alone) / 3)
    assert_near(got, 0.3 * kd_loss(*logits, 3) + 0.7 * gram_loss(*maps))


def test_binary_logits(backend):
    student, teacher = (torch.full((2, 1, 3), x, device=DEVICE) for x in (-3.0, 3.0))
    assert kd_loss(student, teacher, 1, binary=True).item() == pytest.approx(3 * math.tanh(1.5))
    student, teacher, labels = learned(signed(3, 3)), signed(3, 3), signed(3, 3) > 0
    rows = torch.tensor([1, 0, 0], device=DEVICE)
    got = kd_loss(student, teacher, binary=True, weight=rows, labels=labels, kd_weight=0)
    assert_near(got, torch.nn.BCEWithLogitsLoss()(student[0], labels[0].float()))
    assert_accurate("kd_loss", student, teacher, binary=True, reduction="none")


@pytest.mark.parametrize("classes", [135, 258])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_long_rows_that_start_anywhere(classes, dtype, kernels):
    student, teacher = (learned(signed(5, classes, dtype=dtype) * 3) for _ in range(2))
    labels = torch.tensor([0, 1, classes - 1, -100, 40], device=DEVICE)
    with tuning.force(SHORT_TILES._replace(class_tile=16, long_row_tile=1024)):
        assert_accurate("kd_loss", student, teacher, labels=labels, weight=labels != 1)


@pytest.mark.parametrize("shape", [(90, 10), (2, 10, 7, 5), (2, 19, 3, 5)])
def test_few_classes_and_classes_that_are_last_in_memory(shape, backend):
    student, teacher = (signed(shape[0], *shape[2:], shape[1]).movedim(-1, 1) * 3 for _ in range(2))
    labels = teacher.argmax(1)
    assert_accurate("kd_loss", learned(student), learned(teacher), dim=1, labels=labels)


@pytest.mark.parametrize("label", [-1, 5])
def test_a_label_that_is_no_class_is_nan_in_compiled_slices(label):
    def loss(hidden, weight, teacher, labels):
        return kd_loss(kdkernels.LazyLogits(hidden, weight), teacher, labels=labels)

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    labels = torch.tensor([0, label, 2], device=DEVICE)
    assert compiled(learned(signed(3, 4)), signed(5, 4), signed(3, 5), labels).isnan()
