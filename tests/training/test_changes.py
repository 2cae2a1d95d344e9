"""Models and terms that are swapped, shared, cast or built late."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from kdkernels import Distiller, terms
from tests.support import DEVICE, assert_near, signed
from tests.training.models import (
    Function,
    Images,
    assert_same_step,
    half_squares,
    images,
    kd_rows,
    one_term,
)


def layers():
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))


def by_hand(student, teacher, x):
    return half_squares(student[0](x), teacher[0](x))


def test_an_assigned_model_or_layer_is_the_one_that_runs():
    x = signed(2, 3)
    distiller = one_term(layers, terms.GaussianNLL("0"), x)
    distiller.student, distiller.teacher = student, teacher = (
        layers().to(DEVICE),
        layers().to(DEVICE),
    )
    assert_near(distiller(x).loss, by_hand(student, teacher, x))
    assert set(distiller.parameters()) == set(student.parameters())
    assert not teacher[0].weight.requires_grad
    student[0] = nn.Linear(3, 4, device=DEVICE)
    assert_near(distiller(x).loss, by_hand(student, teacher, x))
    distiller.student = nn.Sequential(nn.Identity(), student, nn.Tanh())
    assert_near(distiller(x)[:2], [by_hand(student, teacher, x), student(x).tanh()])
    with pytest.raises(ValueError, match="no layer '0'"):
        distiller.student = nn.Linear(3, 2)


@pytest.mark.parametrize("before_the_build", [False, True])
def test_compiled_models_are_tapped_and_stay_compiled(before_the_build):
    torch.compiler.reset()
    x, graphs, plain = signed(2, 3), [], [layers().to(DEVICE) for _ in range(2)]
    models = [torch.compile(each, backend=lambda g, _: graphs.append(g) or g) for each in plain]
    models[1](x)  # a graph without the taps
    these = {"it": terms.GaussianNLL("0")}
    distiller = Distiller(*(models if before_the_build else plain), example_inputs=x, terms=these)
    distiller.teacher, distiller.student = models
    for _ in range(2):
        assert_near(distiller(x).loss, by_hand(plain[1], plain[0], x))
    assert len(graphs) == 3


def test_a_loss_that_equals_its_term_keeps_its_gradient_under_inductor():
    torch.compiler.reset()
    x = signed(2, 3)
    distiller = one_term(layers, terms.GaussianNLL("0"), x)
    out = torch.compile(distiller, fullgraph=True)(x)
    assert not out.terms["it"].requires_grad
    assert_same_step(distiller, out.loss, by_hand(distiller.student, distiller.teacher, x))


def test_a_term_in_a_second_distiller_starts_anew():
    x, vid = images()[0], terms.VID("layer1", weight=terms.WarmupPlateau(1, 2))
    first = one_term(lambda: Images(3, norm=False), vid, x)
    first.step(1.0)
    before = first(x).loss
    second = one_term(lambda: Images(5), vid, x)
    assert first.terms["it"] is vid
    assert set(first.parameters()).isdisjoint(second.parameters())
    assert (first(x).loss, second.terms["it"].weight()) == (before, 0.5)
    assert second(x).loss.isfinite()


def test_two_threads_keep_their_own_taps():
    together = threading.Barrier(2, timeout=60)

    def forward(model, x):
        if threading.current_thread() is not threading.main_thread():
            together.wait()
        y = model.f(x)
        if threading.current_thread() is not threading.main_thread():
            together.wait()
        return y

    xs = [signed(2, 3), signed(5, 3)]
    distiller = one_term(
        lambda: Function(forward, f=nn.Linear(3, 3)), terms.GaussianNLL("f"), xs[0]
    )
    with ThreadPoolExecutor(2) as pool:
        assert_near([out.loss for out in pool.map(distiller, xs)], [distiller(x).loss for x in xs])


@pytest.mark.parametrize("variance", ["channel", "element"])
def test_variances_and_schedules_stay_in_float32(variance):
    x, weight = images()[0], terms.WarmupPlateau(1, 1, patience=1)
    distiller = one_term(
        lambda: Images(3), terms.VID("layer1", variance=variance, weight=weight), x
    )
    distiller.bfloat16()
    *_, group = distiller.param_groups(1e-3)
    before = copy.deepcopy(group["params"])
    distiller(x.bfloat16()).loss.backward()
    torch.optim.SGD([group]).step()
    assert all((new != old).any() for new, old in zip(group["params"], before, strict=True))
    assert distiller.student.fc.weight.dtype == torch.bfloat16
    for task_loss in (2.003, 2.002, 2.001):
        distiller.step(task_loss)
    assert weight() == 1


def test_a_model_that_changes_its_input():
    x = signed(2, 3)
    kept = x.clone()
    distiller = one_term(
        lambda: Function(lambda m, x: m.f(x.mul_(2)), f=layers()), terms.GaussianNLL("f.0"), x
    )
    distiller.diagnose(x)
    assert torch.equal(x, kept)
    assert_near(distiller(x).loss, by_hand(distiller.student.f, distiller.teacher.f, 2 * kept))


def lazy():
    return nn.Sequential(nn.LazyConv2d(3, 1), nn.LazyBatchNorm2d())


def quantising():
    quantization = pytest.importorskip("torch.ao.quantization")
    model = nn.Sequential(nn.Conv2d(2, 3, 1))
    model.qconfig = quantization.get_default_qat_qconfig()
    return quantization.prepare_qat(model)


def expanded():
    model = nn.Sequential(nn.Conv2d(2, 3, 1))
    model.register_buffer("places", torch.arange(3).expand(2, 3))
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [lazy, quantising, expanded])
def test_unusual_buffers(make):
    x, student = images()[0], make().to(DEVICE)
    before = {} if make is lazy else copy.deepcopy(student.state_dict())
    teacher = nn.Sequential(nn.Conv2d(2, 3, 1)).to(DEVICE)
    distiller = Distiller(teacher, student, example_inputs=x, terms={"it": terms.GaussianNLL("")})
    distiller.diagnose(x)
    torch.testing.assert_close({name: student.state_dict()[name] for name in before}, before)
    out = distiller(x)
    assert_near(out.loss, half_squares(out.logits, teacher(x)))


def test_frozen_layers_may_be_shared():
    x, body = signed(8, 3), nn.Sequential(nn.Linear(3, 9), nn.Dropout()).requires_grad_(False)
    teacher, student = (nn.Sequential(body, nn.Linear(9, 2)).to(DEVICE) for _ in range(2))
    distiller = Distiller(teacher, student, example_inputs=x, terms={"it": terms.Logits()})
    batch = distiller.batch(x)
    assert torch.equal(batch.teacher_logits, teacher[1](body[0](x)))
    assert not torch.equal(batch.student_logits, student[1](body[0](x)))  # its dropout is on


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_teacher():
    x, teacher, student = signed(2, 3), layers().to(DEVICE), layers().to(DEVICE)
    these = {"it": terms.Logits()}
    distiller = Distiller(torch.jit.script(teacher), student, example_inputs=x, terms=these)
    assert_near(distiller(x).loss, kd_rows(student(x), teacher(x)).mean(), 1e-3)
