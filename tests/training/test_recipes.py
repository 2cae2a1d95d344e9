"""Schedules, parameter groups, labels and the diagnosis."""

import math

import pytest
import torch
import torch.nn.functional as F

from kdkernels import Distiller, terms
from tests.support import DEVICE, assert_near
from tests.training.models import Images, Tokens, images


def distil(**these):
    return Distiller(Images(6), Images(3), example_inputs=images()[0], terms=these)


def test_the_weight_rises_then_shrinks_on_a_plateau():
    distiller = distil(vid=terms.VID("layer2", weight=terms.WarmupPlateau()))
    seen = []
    for task_loss in (9, 9, 9, 9, 8, 8, 8, 8, 8, 7, 7, math.nan, 7, 7):
        seen.append(distiller.terms["vid"].weight().item())
        distiller.step(task_loss)
    assert seen == pytest.approx([0.01, 0.02, 0.03, 0.04] + [0.05] * 4 + [0.045] * 5 + [0.0405])
    with pytest.raises(ValueError, match="task_loss"):
        distiller.step()


def test_the_temperature_follows_a_cosine_and_ends_above_zero():
    distiller, seen = distil(kd=terms.Logits(terms.Cosine(4, 4))), []
    for _ in range(6):
        seen.append(distiller.terms["kd"].temperature().item())
        distiller.step()
    assert seen == pytest.approx([4, 2 + 2**0.5, 2, 2 - 2**0.5, 0.1, 0.1])
    assert distiller(images()[0]).loss.isfinite()


@pytest.mark.parametrize("options", [{}, {"variance": "element"}, {"head": "factor"}])
def test_the_variance_has_its_own_rate_no_decay_and_a_clip(options):
    distiller = distil(vid=terms.VID("layer2", weight=1e4, **options), task=terms.CrossEntropy())
    optimizer = torch.optim.SGD(distiller.param_groups(0.1), weight_decay=0.5)
    student, heads, variance = optimizer.param_groups
    assert heads["lr"] < student["lr"] == 0.1
    assert all(2 <= variance["lr"] / group["lr"] <= 3 for group in (student, heads))
    assert (variance["weight_decay"], heads["weight_decay"]) == (0, 0.5)
    assert sum(len(group["params"]) for group in optimizer.param_groups) == len(
        list(distiller.parameters())
    )

    pictures, vid = images()[0], distiller.eval().terms["vid"]
    distiller(pictures).loss.backward()
    others = [parameter.grad.clone() for parameter in heads["params"]]
    assert distiller.clip_variance_gradients() > 1
    assert torch.nn.utils.get_total_norm(
        [p.grad for p in variance["params"]]
    ).item() == pytest.approx(1, rel=1e-4)
    assert_near([parameter.grad for parameter in heads["params"]], others, 0)

    batch = distiller.batch(pictures)
    means, spread = vid.predictions(batch)[0][0][:, :12], vid.variance_range(batch)
    torch.optim.SGD(variance["params"], lr=1).step()
    assert torch.equal(vid.predictions(batch)[0][0][:, :12], means)
    assert vid.variance_range(batch) != spread


def test_a_fixed_variance_has_no_group():
    distiller = distil(vid=terms.VID("layer2", variance="fixed"))
    assert [group["name"] for group in distiller.param_groups(0.1)] == ["student", "heads"]
    assert distiller.clip_variance_gradients() == 0


def test_no_labels_some_labels_and_soft_labels():
    distiller, (pictures, labels) = (
        distil(task=terms.CrossEntropy(), kd=terms.Logits()).eval(),
        images(),
    )
    out = distiller(pictures)
    assert (out.terms["task"], out.loss) == (0, out.terms["kd"])
    labels[1::2] = -100
    assert_near(
        distiller(pictures, labels=labels).terms["task"],
        F.cross_entropy(out.logits[::2], labels[::2]),
    )
    soft = out.logits.detach().flip(0).softmax(1)
    assert_near(distiller(pictures, labels=soft).terms["task"], F.cross_entropy(out.logits, soft))
    with pytest.raises(ValueError, match=r"\(4, 1\).*\(4,\)"):
        distiller(pictures, labels=labels[:, None])


def test_a_mask_of_other_positions_is_refused():
    ids = torch.zeros(2, 4, dtype=torch.long, device=DEVICE)
    distiller = Distiller(
        Tokens(4), Tokens(4), example_inputs=ids, terms={"kd": terms.Logits(dim=-1)}
    )
    with pytest.raises(ValueError, match=r"\(2, 3\).*\(2, 4\)"):
        distiller(ids, mask=ids[:, :3])


def test_diagnose_names_the_idle_and_the_drowning(capsys):
    pictures, labels = images()
    distiller = distil(
        task=terms.CrossEntropy(),
        gram=terms.Gram("layer2", weight=1e-4),
        vid=terms.VID("layer1", weight=1e7),
    ).eval()
    task, gram, vid = distiller.diagnose(pictures, labels=labels)
    assert (gram.verdict, vid.verdict) == ("does nothing", "drowns the rest")
    assert vid.variance == pytest.approx((5, 5))
    batch, parameters = (
        distiller.batch(pictures, labels=labels),
        list(distiller.student.parameters()),
    )
    norms = [
        torch.nn.utils.get_total_norm(
            torch.autograd.grad(
                term.weight * term(batch), parameters, retain_graph=True, materialize_grads=True
            )
        )
        for term in distiller.terms.values()
    ]
    assert task.share == pytest.approx((norms[0] / sum(norms)).item(), rel=1e-4)
    assert task.value == pytest.approx(distiller(pictures, labels=labels).terms["task"].item())
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("does nothing", "5 to 5", f"{task.value:.4g}"))


def test_diagnose_names_a_collapsed_variance_and_nan():
    distiller, (pictures, _) = distil(vid=terms.VID("layer1")), images()
    distiller.terms["vid"].losses[0].raw_var.data[0] = -20
    assert distiller.diagnose(pictures)[0].verdict == "has a variance at its floor"
    assert "is not finite" in distiller.diagnose(pictures * torch.nan)[0].verdict
