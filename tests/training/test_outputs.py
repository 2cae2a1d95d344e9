"""Terms on what the models return."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kdkernels import reference, terms
from tests.support import DEVICE, assert_near, signed
from tests.training.models import Function, images, kd_rows, one_term


def returning(pack):
    def forward(model, x):
        features = model.body(x)
        return pack(features, model.fc(features))

    return lambda: Function(forward, body=nn.Linear(3, 4), fc=nn.Linear(4, 5))


def test_unnamed_outputs_need_the_users_word():
    x, labels = signed(2, 3), torch.tensor([1, 4], device=DEVICE)
    make = returning(lambda features, logits: (features, logits))
    for term in (terms.Logits(), terms.CrossEntropy()):
        with pytest.raises(ValueError, match=r"'0': \(2, 4\), '1': \(2, 5\).*output="):
            one_term(make, term, x)
    with pytest.raises(ValueError, match="output='2' is no tensor"):
        one_term(make, terms.Logits(output=2), x)
    soft, hard = (one_term(make, kind(output=1), x) for kind in (terms.Logits, terms.CrossEntropy))
    assert_near(soft(x).loss, kd_rows(soft.student(x)[1], soft.teacher(x)[1]).mean())
    assert_near(hard(x, labels=labels).loss, F.cross_entropy(hard.student(x)[1], labels))
    batch = soft.batch(x)
    assert_near(
        [*batch.student_output, *batch.teacher_output], [*soft.student(x), *soft.teacher(x)]
    )


@pytest.mark.parametrize(
    "pack",
    [
        lambda f, y: {"hidden": f, "logits": y},
        lambda f, y: {"aux": f, "out": y},
        lambda f, y: (f.sum(), y),
    ],
)
def test_named_or_lone_logits_need_none(pack):
    x = signed(2, 3)
    distiller = one_term(returning(pack), terms.Logits(), x)
    own, theirs = (model.fc(model.body(x)) for model in (distiller.student, distiller.teacher))
    assert_near(distiller(x)[:2], [kd_rows(own, theirs).mean(), own])


def test_losses_are_no_logits():
    x, make = signed(2, 3), returning(lambda f, y: {"boxes": f.sum(), "classes": y.sum()})
    with pytest.raises(ValueError, match="ModelLoss"):
        one_term(make, terms.Logits(), x)
    distiller = one_term(make, terms.ModelLoss(), x)
    assert_near(distiller(x).loss, sum(distiller.student(x).values()))
    with pytest.raises(ValueError, match="returned no loss"):
        one_term(returning(lambda f, y: y), terms.ModelLoss(), x)(x)


def binary_kl(student, teacher):
    q = teacher.sigmoid()
    entropy = F.binary_cross_entropy_with_logits(teacher, q, reduction="none")
    return F.binary_cross_entropy_with_logits(student, q, reduction="none") - entropy


@pytest.mark.parametrize("shape", [lambda y: y, lambda y: y.squeeze(1)])
def test_one_logit(shape):
    def make():
        return Function(lambda model, x: shape(model.fc(x)), fc=nn.Linear(3, 1))

    x, labels = signed(4, 3), torch.tensor([1, 0, -100, 1], device=DEVICE)
    for term in (terms.Logits(), terms.CrossEntropy()):
        with pytest.raises(ValueError, match="binary=True"):
            one_term(make, term, x)(x, labels=labels)
    soft = one_term(make, terms.Logits(1, binary=True), x)
    assert_near(soft(x).loss, binary_kl(soft.student(x), soft.teacher(x)).mean(), 1e-4)
    hard, kept = one_term(make, terms.CrossEntropy(binary=True), x), labels >= 0
    want = F.binary_cross_entropy_with_logits(hard.student(x).view(-1)[kept], labels[kept].float())
    assert_near(hard(x, labels=labels).loss, want)


@pytest.mark.parametrize("squeezed", [False, True])
def test_binary_logits_under_a_pixel_mask(squeezed):
    def make():
        return Function(lambda m, x: m.f(x)[:, 0] if squeezed else m.f(x), f=nn.Conv2d(2, 3, 1))

    x, mask = images(2)[0], signed(2, 8, 8) > 0
    distiller = one_term(make, terms.Logits(1, binary=True), x)
    losses = binary_kl(distiller.student(x), distiller.teacher(x))
    want = (losses if squeezed else losses.mean(1))[mask].mean()
    assert_near(distiller(x, mask=mask).loss, want, 1e-4)


def test_sequence_first_logits_take_a_mask_and_labels():
    def make():
        return Function(lambda m, x: m.fc(x.transpose(0, 1)), fc=nn.Linear(3, 5))

    x, mask = signed(4, 4, 3), torch.ones(4, 4, device=DEVICE).tril()
    labels = torch.randint(5, (4, 4), device=DEVICE)
    soft, hard, real = (
        one_term(make, terms.Logits(), x),
        one_term(make, terms.CrossEntropy(), x),
        mask.T == 1,
    )
    assert_near(soft(x, mask=mask).loss, kd_rows(soft.student(x), soft.teacher(x))[real].mean())
    want = F.cross_entropy(hard.student(x)[real], labels[real])
    assert_near(hard(x, mask=mask, labels=labels).loss, want)


def test_a_model_that_requires_labels_gets_them():
    class Margin(nn.Linear):
        def forward(self, x, labels):
            return super().forward(x) - F.one_hot(labels, 5)

    x, labels = signed(2, 3), torch.tensor([1, 4], device=DEVICE)
    distiller = one_term(lambda: Margin(3, 5), terms.Logits(), {"x": x, "labels": labels})
    own, theirs = distiller.student(x, labels), distiller.teacher(x, labels)
    assert_near(distiller(x, labels=labels).loss, kd_rows(own, theirs).mean())


def test_channel_wise(backend):
    x = images()[0]
    distiller = one_term(lambda: nn.Conv2d(2, 3, 1), terms.ChannelWise("", 2), x)
    own, theirs = (model(x).flatten(2) for model in (distiller.student, distiller.teacher))
    assert_near(distiller(x).loss, reference.kd_loss(own.double(), theirs, 2, dim=2))
