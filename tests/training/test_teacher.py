"""The teacher does no needless work, and its outputs can be stored."""

import pytest
import torch
from torch import nn

from kdkernels import Distiller, Tap, terms
from tests.support import DEVICE, assert_near, signed
from tests.training.models import (
    Function,
    Images,
    Tokens,
    every_term,
    half_squares,
    images,
    one_term,
)
from tests.training.test_taps import patches, pyramid


class Reading(terms.Gram):
    def forward(self, batch):
        return super().forward(batch) + batch.teacher_logits.mean()


@pytest.mark.parametrize(
    ("term", "layers"),
    [
        (terms.CrossEntropy, []),
        (lambda: terms.Gram("layer1"), ["layer1"]),
        (lambda: terms.VID(Tap("relu", call=1)), ["layer1", "layer2"]),
        (terms.Logits, ["layer1", "layer2", "fc"]),
        (lambda: Reading("layer1"), ["layer1", "layer2", "fc"]),
    ],
)
def test_it_runs_no_further_than_is_needed(term, layers):
    x, ran = images()[0], []
    distiller = one_term(lambda: Images(3), term(), x)
    for name in ("layer1", "layer2", "fc"):
        distiller.teacher.get_submodule(name).register_forward_pre_hook(
            lambda *_, n=name: ran.append(n)
        )
    assert distiller(x).loss.isfinite()
    assert ran == layers


@pytest.mark.xdist_group("libraries")
def test_it_keeps_no_cache():
    hf = pytest.importorskip("transformers")
    config, ids = (
        hf.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1),
        torch.ones(1, 3).long(),
    )
    distiller = one_term(lambda: hf.GPT2LMHeadModel(config), terms.Logits(), ids)
    assert distiller.batch(ids.to(DEVICE)).teacher_output.past_key_values is None


def changing(change):
    def forward(model, x):
        model.runs += 1
        model.seen = model.f(x)
        return change(model, model.seen)

    model = Function(forward, f=nn.Linear(3, 3), drop=nn.Dropout(inplace=True))
    model.runs = 0
    return model


CHANGES = {
    "none": lambda model, y: y + 1,
    "a view's": lambda model, y: y[0].relu_(),
    "past autograd": lambda model, y: y.data.add_(1),
    "an item": lambda model, y: y.__setitem__(0, 0) or y,
    "dropout": lambda model, y: model.drop(y),
    "in training only": lambda model, y: y.mul_(2) if model.training else y,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_tap_is_copied_only_if_it_is_changed(change):
    x = signed(4, 3)
    distiller = one_term(lambda: changing(CHANGES[change]), terms.GaussianNLL("f"), x)
    student, want = distiller.student, half_squares(distiller.student.f(x), distiller.teacher.f(x))
    student.runs = 0
    assert_near([distiller(x).loss, distiller(x).loss], [want, want])
    assert student.runs == 2 + (change == "in training only")
    assert (distiller.batch(x).student_features["f"] is student.seen) == (change == "none")


def on_images():
    return Images(6), Images(3, norm=False), every_term, {"x": images()[0]}


def on_tokens():
    ids = torch.randint(11, (4, 5), device=DEVICE)

    def these():
        return {"kd": terms.Logits(), "vid": terms.VID("mix"), "gram": terms.Gram("embed")}

    return Tokens(6), Tokens(4), these, {"input_ids": ids, "attention_mask": ids > 2}


def on_patches():
    def these():
        return {kind.__name__: kind("", channel_dim=-1) for kind in (terms.GaussianNLL, terms.Gram)}

    return patches(2, 5), patches(4, 1), these, {"x": signed(4, 1, 8, 16)}


def on_a_pyramid():
    def these():
        return {"levels": terms.GaussianNLL({"0": "0:1"}), "calls": terms.NST("0.conv")}

    return pyramid(), pyramid(), these, {"input": images()[0]}


def sequence_first():
    def make():
        return Function(lambda m, x: (m.f(x.transpose(0, 1)), x), f=nn.Linear(3, 5))

    return (
        make(),
        make(),
        lambda: {"kd": terms.Logits(output=0), "it": terms.Gram("f")},
        {"x": signed(4, 2, 3)},
    )


@pytest.mark.parametrize(
    "problem", [on_images, on_tokens, on_patches, on_a_pyramid, sequence_first]
)
def test_stored_outputs_serve_this_distiller_and_one_with_no_teacher(problem, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    teacher, student, these, inputs = problem()
    first = Distiller(teacher, student, example_inputs=inputs, terms=these())
    files.save_file(first.teacher_outputs(**inputs), tmp_path / "stored")
    stored = files.load_file(tmp_path / "stored")
    second = Distiller(None, student, example_inputs=inputs, terms=these(), teacher_outputs=stored)
    second.load_state_dict(first.state_dict())
    inputs, stored = ({key: x[1:3] for key, x in each.items()} for each in (inputs, stored))
    want = first(**inputs).terms
    first.teacher = None
    for distiller in (first, second):
        torch.testing.assert_close(distiller(**inputs, teacher_outputs=stored).terms, want)
    with pytest.raises(ValueError, match="no teacher: pass"):
        first(**inputs)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x[:1], "does not fit"),
        (lambda x: x[:, :2], "does not fit"),
        (lambda x: x[..., :4], "does not fit"),
        (lambda x: x.flatten(2), "does not fit"),
        (None, "no layer 'layer1'"),
    ],
)
@pytest.mark.parametrize("stride", [1, 2])
def test_outputs_that_do_not_fit_are_refused(spoil, message, stride):
    x, these = images()[0], {"it": terms.VID("layer1")}
    distiller = Distiller(Images(6), Images(3, stride), example_inputs=x, terms=these)
    stored = {key: spoil(value) for key, value in distiller.teacher_outputs(x).items() if spoil}
    with pytest.raises(ValueError, match=message):
        distiller(x, teacher_outputs=stored)
