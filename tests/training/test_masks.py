"""Padding changes no term, however its mask is written."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kdkernels import Distiller, Tap, reference, terms
from tests.support import DEVICE, assert_near, signed
from tests.training.models import Function, Tokens, assert_same_step, half_squares, one_term


def all_terms(first, second):
    kinds = terms.Gram, terms.GramAttention, terms.GaussianNLL, terms.AttentionTransfer, terms.NST
    kinds += terms.PatchGram, terms.ChannelWise, terms.Similarity, terms.FSP, terms.VID
    found = {kind.__name__: kind([first, second]) for kind in kinds}
    factor = terms.VID(second, head="factor", hidden_channels=3)
    return found | {"factor": factor, "kd": terms.Logits(), "task": terms.CrossEntropy()}


def tokens(lengths, longest=6):
    ids = torch.randint(11, (len(lengths), longest), device=DEVICE)
    return ids, (torch.arange(longest) < torch.tensor(lengths)[:, None]).to(DEVICE)


def on_tokens(these):
    return Distiller(Tokens(6), Tokens(4), example_inputs=tokens([6])[0], terms=these)


def assert_same_terms(got, want):
    torch.testing.assert_close(got.terms, want.terms, rtol=1e-4, atol=1e-8)


def test_more_padded_tokens_and_rows():
    distiller, (ids, mask) = on_tokens(all_terms("embed", "mix")), tokens([6, 4, 2])
    more_ids, more_mask = (F.pad(x, (0, 18, 0, 2)) for x in (ids, mask))
    want = distiller(ids, attention_mask=mask, labels=ids)
    assert_same_terms(distiller(more_ids, more_mask, labels=more_ids), want)
    row = ids[1:2, :4]
    assert_same_terms(distiller(ids[1:2], mask[1:2], labels=ids[1:2]), distiller(row, labels=row))


@pytest.mark.parametrize("channel_axis", [False, True])
def test_more_padded_pixels_with_layers_of_other_sizes(channel_axis):
    def model(stride):
        layers = nn.Conv2d(2, 3 + stride, stride, stride), nn.Conv2d(3 + stride, 4, 2, 2)
        return nn.Sequential(*layers, nn.Upsample(scale_factor=2 * stride)).to(DEVICE)

    x, labels = signed(2, 2, 8, 8), torch.randint(4, (2, 8, 8), device=DEVICE)
    distiller = Distiller(model(1), model(2), example_inputs=x, terms=all_terms("0", "1"))
    more, more_labels, mask = (
        F.pad(each, (0, 8, 0, 4), value=0) for each in (x, labels, labels >= 0)
    )
    mask = mask[:, None] if channel_axis else mask
    assert_same_terms(distiller(more, labels=more_labels, mask=mask), distiller(x, labels=labels))


def additive(mask, low=-1e4):
    return torch.where(mask, 0.0, low)


def causal(mask):
    return mask[:, None] & torch.ones(6, 6, dtype=torch.bool, device=DEVICE).tril()


FORMS = {
    "integers": lambda mask: mask.long(),
    "segments": lambda mask: mask * torch.arange(1, 7, device=DEVICE),
    "floats": lambda mask: mask.bfloat16(),
    "additive": additive,
    "3-D": causal,
    "4-D": lambda mask: mask[:, None, None].float(),
    "4-D, causal and additive": lambda mask: additive(causal(mask)[:, None], -torch.inf),
    "4-D, with padding that sees nothing": lambda mask: (mask[:, None] & mask[..., None])[:, None],
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("keyword", ["attention_mask", "mask"])
def test_every_form_of_a_mask(form, keyword):
    distiller = on_tokens({"task": terms.CrossEntropy(), "hint": terms.GaussianNLL("mix")})
    ids, mask = tokens([6, 4, 2])
    assert_same_terms(
        distiller(ids, labels=ids, **{keyword: form(mask)}), distiller(ids, mask, labels=ids)
    )


def test_an_additive_mask_with_no_padding():
    distiller, (ids, mask) = on_tokens({"kd": terms.Logits()}), tokens([6, 6])
    assert_same_terms(distiller(ids, attention_mask=additive(mask)), distiller(ids))


def test_the_teachers_tokens_have_their_own_mask():
    distiller, (ids, mask), (other, theirs) = (
        on_tokens({"it": terms.Similarity("mix")}),
        tokens([6, 2]),
        tokens([3, 6]),
    )
    got = distiller(ids, mask, teacher_inputs={"input_ids": other, "attention_mask": theirs}).loss
    own, target = (
        distiller.student.mix(distiller.student.embed(ids)),
        distiller.teacher.mix(distiller.teacher.embed(other)),
    )
    assert_near(got, reference.similarity_loss(own * mask[..., None], target * theirs[..., None]))


def test_a_tap_names_its_mask_or_has_none():
    def make():
        return Function(lambda model, x, **_: model.f(x), f=nn.Linear(3, 3))

    x, (_, mask) = signed(2, 6, 3), tokens([6, 2])
    example = {"x": x, "frames": mask, "attention_mask": mask[:, :4]}
    with pytest.raises(ValueError, match=r"Tap\(mask=\)"):
        one_term(make, terms.GaussianNLL("f"), example)
    with pytest.raises(ValueError, match="no argument 'frame'"):
        one_term(make, terms.GaussianNLL(Tap("f", mask="frame")), example)
    for name, real in (("frames", mask), (None, mask | True)):
        distiller = one_term(make, terms.GaussianNLL(Tap("f", mask=name)), example)
        want = half_squares(distiller.student(x)[real], distiller.teacher(x)[real])
        assert_near(distiller(**example).loss, want)


def test_a_texts_mask_leaves_the_tokens_of_an_image_alone():
    def forward(model, pictures, ids, attention_mask):
        return model.see(model.patch(pictures).flatten(2).mT), model.read(ids)

    def make():
        return Function(forward, patch=nn.Conv2d(1, 3, 1), see=nn.Tanh(), read=nn.Embedding(11, 3))

    ids, mask = tokens([6, 2])
    inputs = {"pictures": signed(2, 1, 2, 3), "ids": ids, "attention_mask": mask}
    distiller = one_term(make, terms.GaussianNLL(["see", "read"]), inputs)
    own, theirs = distiller.student(**inputs), distiller.teacher(**inputs)
    want = half_squares(own[0], theirs[0]) + half_squares(own[1][mask], theirs[1][mask])
    assert_near(distiller(**inputs).loss, want)


def test_the_mask_of_a_sound_is_pooled_to_its_frames():
    x, (_, mask) = signed(2, 1, 6), tokens([6, 2])
    distiller = one_term(lambda: nn.Conv1d(1, 3, 2, 2), terms.GaussianNLL(""), x)
    own, theirs = (model(x).mT[mask[:, ::2]] for model in (distiller.student, distiller.teacher))
    assert_near(distiller(x, mask=mask).loss, half_squares(own, theirs))


class Masking(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x + mask.sum())


def test_a_models_own_mask_reaches_it():
    x, (_, mask) = signed(2, 6, 3), tokens([6, 2])
    distiller = one_term(lambda: Masking(3, 3), terms.GaussianNLL(""), x)
    with pytest.raises(ValueError, match="term_mask="):
        distiller(x, mask=~mask)
    for given, real in (({"mask": ~mask, "term_mask": None}, mask | True), ({"mask": mask}, mask)):
        own, theirs = distiller.student(x, given["mask"]), distiller.teacher(x, given["mask"])
        assert_near(distiller(x, **given).loss, half_squares(own[real], theirs[real]))


def test_torchs_transformer_has_a_mask_for_each_sequence():
    def make():
        return nn.Transformer(4, 2, 1, 1, 8, dropout=0)

    source, target, (_, first), (_, second) = (
        signed(6, 2, 4),
        signed(6, 2, 4),
        tokens([6, 2]),
        tokens([3, 6]),
    )
    masks = {"src_key_padding_mask": ~first, "tgt_key_padding_mask": ~second}
    with pytest.warns(UserWarning, match="nested"):
        distiller = one_term(make, terms.GaussianNLL(["encoder", "decoder"]), (source, target))
    batch = distiller.batch(source, target, **masks)
    want = sum(
        half_squares(batch.student_features[name][real.T], batch.teacher_features[name][real.T])
        for name, real in (("encoder", first), ("decoder", second))
    )
    assert_near(distiller(source, target, **masks).loss, want)


def test_the_causal_mask_of_torchs_encoder_reaches_it():
    def make():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True), 1)

    x, hidden = signed(2, 6, 4), ~causal(tokens([6])[1])[0]
    distiller = one_term(make, terms.GaussianNLL(""), x)
    want = half_squares(distiller.student(x, hidden), distiller.teacher(x, hidden))
    assert_near(distiller(x, mask=hidden).loss, want)
    with pytest.raises(ValueError, match="term_mask="):
        distiller(signed(6, 6, 4), mask=hidden)


def test_micro_batches_with_totals_give_the_whole_batchs_step():
    these = all_terms("embed", "mix")
    del these["Similarity"]  # it compares the samples of one call

    class Own(terms.Term):
        def forward(self, batch):
            return batch.student_logits[:, 0].square().mean()

    distiller, (ids, mask) = on_tokens(these | {"own": Own()}), tokens([6, 5, 0, 2, 1])
    whole = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(ids < 3, -100)}
    parts = [{name: x[rows] for name, x in whole.items()} for rows in (slice(3), slice(3, 5))]
    totals = distiller.totals(parts)
    outs = [distiller(**each, totals=totals) for each in parts]
    summed = {name: outs[0].terms[name] + outs[1].terms[name] for name in outs[0].terms}
    torch.testing.assert_close(summed, distiller(**whole).terms, rtol=1e-4, atol=1e-8)
    assert_same_step(distiller, outs[0].loss + outs[1].loss, distiller(**whole).loss)
    with pytest.raises(ValueError, match="same kinds of mask"):
        distiller.totals([whole, {"input_ids": ids}])


def test_a_pixel_mask_is_pooled_to_an_images_tokens():
    def forward(model, x):
        patches = model.patch(x).flatten(2).mT
        return torch.cat([patches[:, :1] * 2, patches], 1)

    x, mask = signed(1, 1, 4, 4), torch.tensor([[[1, 1, 0, 0]] * 4], device=DEVICE)
    distiller = one_term(
        lambda: Function(forward, patch=nn.Conv2d(1, 3, 2, 2)), terms.GaussianNLL(""), x
    )
    own, theirs = (model(x)[:, [0, 1, 3]] for model in (distiller.student, distiller.teacher))
    assert_near(distiller(x, mask=mask).loss, half_squares(own, theirs))


def test_masks_totals_and_shifted_labels_compile_to_one_graph():
    torch.compiler.reset()
    these = {
        "task": terms.CrossEntropy(),
        "kd": terms.Logits(),
        "gram": terms.Gram(Tap("mix", input=True)),
    }
    (ids, mask), models = tokens([6, 2]), (Tokens(6), Tokens(4))
    distiller = Distiller(*models, example_inputs=ids, terms=these, shift_labels=True)
    inputs = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids}
    inputs["totals"] = distiller.totals([inputs, inputs])
    compiled = torch.compile(distiller, fullgraph=True, backend="eager")
    assert_same_terms(compiled(**inputs), distiller(**inputs))
