import pytest
import torch

import kdkernels
from kdkernels.functional import patch_gram_loss
from kdkernels.kernels.runtime import tuning
from tests.support import DEVICE, DTYPES, LAYOUTS, assert_accurate, assert_near, learned, signed


def test_the_formula_on_known_numbers(backend):
    student = torch.tensor([[[3.0, 2.0], [4.0, 0.0]]], device=DEVICE)  # a cosine of 0.6
    teacher = torch.tensor([[[5.0, -1.0]]], device=DEVICE)  # and of -1
    assert kdkernels.PatchGramLoss()(student, teacher).item() == pytest.approx(2 * 1.6**2 / 4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("shape", [(2, 20, 5, 4), (2, 5, 6, 7)], ids=["direct", "thin"])
def test_a_mask_hides_nan_in_every_form(dtype, layout, shape, backend):
    mask = signed(shape[0], 1, *shape[2:]) > -0.5
    student, teacher = (
        LAYOUTS[layout](signed(shape[0], c, *shape[2:], dtype=dtype).masked_fill(~mask, torch.nan))
        for c in (shape[1], shape[1] + 3)
    )
    with tuning.force(tuning.Settings(1, gram_tile=16)):
        assert_accurate("patch_gram_loss", learned(student), learned(teacher), weight=mask)


def test_the_mean_is_over_the_batchs_pairs_of_real_positions(backend):
    student, teacher, lengths = signed(3, 4, 6), signed(3, 7, 6), [6, 2, 0]
    mask = torch.arange(6, device=DEVICE) < torch.tensor(lengths, device=DEVICE)[:, None]
    alone = [
        patch_gram_loss(student[[k], :, :n], teacher[[k], :, :n]) for k, n in enumerate(lengths)
    ]
    for weight in (mask, mask[:, None], mask.long(), mask.half()):
        got = patch_gram_loss(student, teacher, weight=weight)
        assert_near(got, (36 * alone[0] + 4 * alone[1]) / 40)


def test_nothing_real_gives_zero(backend):
    student = learned(signed(2, 3, 4))
    loss = patch_gram_loss(student, signed(2, 3, 4), weight=torch.zeros(4, device=DEVICE))
    assert loss.item() == 0
    assert not torch.autograd.grad(loss, student)[0].any()


def test_a_student_whose_channels_are_its_teachers_rotated(backend):
    """As the loss converges. The thin form cancels there, and must take its way out."""
    teacher, rotation = signed(1, 4, 280), torch.linalg.qr(signed(4, 4)).Q
    student = rotation @ teacher + 0.2 * signed(1, 4, 280)
    assert_accurate("patch_gram_loss", learned(student), teacher)


def test_layers_with_and_without_a_mask_under_torch_compile(backend):
    torch.compiler.reset()
    students, teachers = [learned(signed(2, 3, 5)) for _ in range(2)], [signed(2, 4, 5)] * 2
    options = {"weight": [signed(2, 5) > 0, None], "per_layer": True}
    compiled = torch.compile(patch_gram_loss, fullgraph=True, backend="aot_eager")
    got = compiled(students, teachers, **options)
    want = kdkernels.reference.patch_gram_loss(students, teachers, **options)
    grads = [torch.autograd.grad(each.sum(), students) for each in (got, want)]
    assert_near([got, *grads[0]], [want, *grads[1]])
