"""Taps, heads and the teacher."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F

from kdkernels import Distiller, reference, terms
from tests.support import DEVICE, assert_near, signed
from tests.training.models import Images, every_term, images
from tools.traffic import without_launches


def distil(these, teacher=None, student=None):
    return Distiller(
        teacher or Images(6), student or Images(3, 2), example_inputs=images(1)[0], terms=these
    )


def test_the_step_written_by_hand(backend):
    models = pytest.importorskip("torchvision.models")
    thin = {"groups": 1, "num_classes": 10, "zero_init_residual": False}
    teacher, student = (
        models.resnet34(**thin).to(DEVICE).double(),
        models.resnet18(**thin).to(DEVICE).double(),
    )
    pictures, labels = signed(2, 3, 32, 32).double(), torch.tensor([1, 2], device=DEVICE)
    distiller = Distiller(teacher, student, example_inputs=pictures, terms={
        "task": terms.CrossEntropy(),
        "logits": terms.Logits(temperature=3, weight=0.3),
        "vid": terms.VID(["layer3", "layer4"], weight=0.05),
        "gram": terms.GramAttention({"layer2.1": "layer2"}, weight=10),
    })  # fmt: skip
    optimizer = torch.optim.SGD(distiller.param_groups(lr=0.1), momentum=0.9)
    out = distiller(pictures, labels=labels)

    def stages(model):
        maps = [model.layer1(model.maxpool(model.relu(model.bn1(model.conv1(pictures)))))]
        for layer in (model.layer2, model.layer3, model.layer4):
            maps.append(layer(maps[-1]))
        return maps, model.fc(maps[-1].mean((2, 3)))

    (s_maps, s_logits), (t_maps, t_logits) = stages(student), stages(teacher)
    vid = sum(
        reference.vid_loss(each.head(s), each.raw_var.view(-1, 1, 1), t, floor=0.01)
        for each, s, t in zip(distiller.terms["vid"].losses, s_maps[2:], t_maps[2:], strict=True)
    )
    want = F.cross_entropy(s_logits, labels) + 0.3 * reference.kd_loss(s_logits, t_logits, 3)
    want = want + 0.05 * vid + 10 * reference.gram_attention_loss(s_maps[1], t_maps[1])
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    assert_near([out.loss, out.logits, out.terms["vid"]], [want, s_logits, vid], 1e-9)
    assert_near(
        torch.autograd.grad(out.loss, parameters), torch.autograd.grad(want, parameters), 1e-7
    )
    assert not out.terms["vid"].requires_grad
    distiller.step(out.terms["task"])


def test_each_term_is_its_loss(backend):
    distiller = distil(every_term()).eval()
    pictures, labels = images()
    batch, got = distiller.batch(pictures), distiller(pictures, labels=labels).terms
    (s1, s2), (t1, t2) = batch.student_features.values(), batch.teacher_features.values()

    def adapted(name, *maps):
        return [
            layer(x)
            for layer, x in zip(distiller.terms[name].adapters.values(), maps, strict=False)
        ]

    def pool(x, side):
        return F.adaptive_avg_pool2d(x, side)

    def grow(x):
        return F.interpolate(x, 4, mode="bilinear")

    flows = adapted("fsp", s1, s2)
    want = {
        "task": F.cross_entropy(batch.student_logits, labels),
        "kd": reference.kd_loss(batch.student_logits.double(), batch.teacher_logits, 4),
        "gram": reference.gram_loss(adapted("gram", s1, s2), [t1, t2]),
        "attention": reference.gram_attention_loss(s2, t1),
        "at": reference.attention_transfer_loss([s1, s2], [pool(t1, 4), pool(t2, 2)]),
        "nst": reference.nst_loss(grow(s2), t2),
        "sp": reference.similarity_loss([s1, s2], [t1, t2]),
        "fsp": reference.fsp_loss([pool(flows[0], 2), flows[1]], [pool(t1, 4), t2]),
        "hint": F.mse_loss(grow(adapted("hint", s2)[0]), t2) / 2,
    }
    assert_near([got[name] for name in want], list(want.values()))


def test_a_later_in_place_relu_does_not_change_a_tap():
    distiller, (pictures, _) = distil({"t": terms.Gram("layer1")}), images()
    tapped = distiller.batch(pictures).student_features["layer1"]
    assert_near(tapped, distiller.student.layer1(pictures))
    assert tapped.min() < 0


@pytest.mark.xdist_group("libraries")
def test_timm_and_torchvision_with_1280_channels_against_512():
    timm, models = map(pytest.importorskip, ["timm", "torchvision.models"])
    teacher, student = (
        timm.create_model("resnet18", num_classes=10),
        models.mobilenet_v2(num_classes=10),
    )
    pictures = signed(2, 3, 64, 64)
    these = {"gram": terms.GramAttention({"features": "layer4"}), "kd": terms.Logits()}
    distiller = Distiller(
        teacher.to(DEVICE), student.to(DEVICE), example_inputs=pictures, terms=these
    )
    assert distiller.terms["gram"].adapters["0"].weight.shape == (512, 1280, 1, 1)
    distiller(pictures).loss.backward()
    assert student.features[0][0].weight.grad.any()


def bert(width):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=20,
        hidden_size=width,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=8,
    )
    return transformers.BertForMaskedLM(config).to(DEVICE)


@pytest.mark.xdist_group("libraries")
def test_hugging_face_outputs_keywords_and_padding():
    transformers = pytest.importorskip("transformers")
    ids = torch.randint(20, (2, 6), device=DEVICE)
    inputs = transformers.BatchEncoding({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    these = {
        "kd": terms.Logits(dim=-1),
        "task": terms.CrossEntropy(dim=-1),
        "vid": terms.VID(
            ["bert.encoder.layer.0", "bert:last_hidden_state"], channel_dim=-1, head="factor"
        ),
        "plain": terms.VID("bert.encoder.layer.1.attention", channel_dim=-1),
        "gram": terms.GramAttention("bert.encoder", channel_dim=-1),
    }
    distiller = Distiller(bert(8), bert(4), example_inputs=inputs, terms=these).eval()
    padded = {key: F.pad(value, (0, 3)) for key, value in inputs.items()}
    want = distiller(**inputs, labels=ids).terms
    assert_near(
        list(distiller(**padded, labels=padded["input_ids"]).terms.values()), list(want.values())
    )


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("layr2", ValueError, r"no layer 'layr2'; the nearest are \['layer2'"),
        ("relu", RuntimeError, "'relu' ran 2 times"),
        ("unused", RuntimeError, "'unused' never ran"),
        ("layer1:logits", ValueError, "no item 'logits'"),
    ],
)
def test_a_layer_that_cannot_be_tapped(name, error, message):
    student = Images(3)
    with pytest.raises(error, match=message):
        distil({"t": terms.Gram(name)}, student=student)
    assert student.training
    assert not any(module._forward_hooks for module in student.modules())


def test_torchs_own_transformer_with_padding():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, device=DEVICE)
    teacher, student = (torch.nn.TransformerEncoder(layer, 2) for _ in range(2))
    tokens, padding = signed(2, 5, 8), torch.arange(10, device=DEVICE).view(2, 5) > 7
    these = {"hint": terms.GaussianNLL("layers.0", channel_dim=-1)}
    distiller = Distiller(teacher, student, example_inputs=tokens, terms=these).eval()
    assert distiller(tokens, src_key_padding_mask=padding, mask=~padding).loss < 1e-10
    assert teacher.use_nested_tensor


def test_a_reentrant_checkpoint_is_an_error():
    distiller = distil({"t": terms.Gram("layer2")})
    distiller.student.reentrant = True
    with pytest.raises(RuntimeError, match=r"reentrant checkpoint.*use_reentrant=False"):
        distiller(images()[0])


def test_building_and_diagnosing_disturb_nothing(capsys):
    teacher, student, (pictures, labels) = Images(6), Images(3), images()
    student.drop.eval()
    before, random_state = copy.deepcopy(student.state_dict()), torch.get_rng_state()
    distiller = Distiller(teacher, student, example_inputs=pictures, terms=every_term())
    distiller.diagnose(pictures, labels=labels)
    torch.testing.assert_close(student.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (student.training, student.drop.training) == (True, False)
    assert all(parameter.grad is None for parameter in distiller.parameters())


def test_the_teacher_is_frozen_apart_and_run_once():
    distiller, calls = distil(every_term()).train(), []
    for model in (distiller.teacher, distiller.student):
        model.register_forward_hook(lambda module, *_: calls.append(module.training))
    distiller.teacher.train()
    distiller(images()[0]).loss.backward()
    assert calls == [False, True]
    assert not any(parameter.requires_grad for parameter in distiller.teacher.parameters())
    assert {key.split(".")[0] for key in distiller.state_dict()} == {"student", "terms"}
    assert not set(distiller.parameters()) & set(distiller.teacher.parameters())
    assert next(distiller.to("meta").teacher.parameters()).is_meta


def test_a_teacher_in_another_dtype_or_on_the_cpu():
    teacher, student, (pictures, _) = Images(6), Images(3).eval(), images()
    want = distil({"kd": terms.Logits(1)}, teacher, student)(pictures).loss
    got = distil({"kd": terms.Logits(1)}, copy.deepcopy(teacher).cpu().bfloat16(), student)(
        pictures
    ).loss
    assert got.dtype == torch.float32
    assert_near(got, want, 0.05)


def test_a_shared_teacher_is_refused():
    student = Images(3)
    with pytest.raises(ValueError, match="deepcopy"):
        distil({"kd": terms.Logits()}, student, student)
    assert all(parameter.requires_grad for parameter in student.parameters())


def test_a_terms_layers_go_in_one_call_and_nothing_waits_for_the_device():
    distiller = distil(every_term()).to("meta")
    pictures, labels = (x.to("meta") for x in images())
    with without_launches():
        out = distiller(pictures, labels=labels)  # reading a meta tensor would raise
        out.loss.backward()
        distiller.step(out.terms["task"])
    with without_launches() as traffic:
        distiller.terms["vid"](distiller.batch(pictures))
    assert traffic.launches == 2


def test_afterwards_the_student_is_plain():
    distiller, (pictures, _) = distil(every_term()), images()
    distiller(pictures).loss.backward()
    student = distiller.student.eval()
    assert b"kdkernels" not in pickle.dumps(student)
    assert_near(torch.export.export(student, (pictures,)).module()(pictures), student(pictures))
    file = io.BytesIO()
    torch.save(distiller.eval(), file)
    restored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert restored(pictures).loss == distiller(pictures).loss
