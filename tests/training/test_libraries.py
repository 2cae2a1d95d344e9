"""Models of timm, torchvision, transformers and peft, each against its step written by hand."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kdkernels import Distiller, Tap, reference, terms
from tests.support import DEVICE, ROOT, assert_near, signed
from tests.training.models import assert_same_step, half_squares, kd_rows, one_term

pytestmark = [pytest.mark.xdist_group("libraries"), pytest.mark.filterwarnings("ignore")]
TEXT = {"vocab_size": 24, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
TEXT |= {"num_hidden_layers": 1, "initializer_range": 0.3}
STILL = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


@pytest.fixture
def timm():
    return pytest.importorskip("timm")


@pytest.fixture
def hf():
    return pytest.importorskip("transformers")


def text(lengths=(6, 3)):
    ids = torch.randint(3, 24, (len(lengths), 6), device=DEVICE)
    mask = (torch.arange(6) < torch.tensor(lengths)[:, None]).long().to(DEVICE)
    return {"input_ids": ids, "attention_mask": mask}


def adapted(distiller, features):
    return distiller.terms["it"].adapters["0"](features)


def vit(timm, **options):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 8, "depth": 1, "num_heads": 2}
    return timm.models.VisionTransformer(**sizes | options, num_classes=5).to(DEVICE)


@pytest.mark.parametrize("tap", ["norm", Tap("norm", channel_dim=-1, prefix_tokens=1, grid=True)])
def test_a_vit_teaches_a_resnet(tap, timm):
    teacher, student = vit(timm), timm.create_model("test_resnet", num_classes=5).to(DEVICE)
    x, these = (
        signed(2, 3, 32, 32),
        {"it": terms.GaussianNLL({"layer3": tap}), "kd": terms.Logits()},
    )
    distiller = Distiller(teacher, student, example_inputs=x[:1], terms=these)
    last, (*_, third, _) = student.forward_intermediates(x)
    grown = F.interpolate(adapted(distiller, third), 4, mode="bilinear")
    patches = teacher.forward_features(x)[:, 1:].mT.unflatten(2, (4, 4))
    want = half_squares(grown, patches) + kd_rows(student.forward_head(last), teacher(x)).mean()
    assert_same_step(distiller, distiller(x).loss, want)


def test_a_resnet_teaches_dinov2_with_registers(timm, hf):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
    student = hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**sizes, image_size=32))
    teacher, x = timm.create_model("test_resnet").to(DEVICE), signed(2, 3, 32, 32)
    these = {"it": terms.GaussianNLL({":hidden_states:1": "layer1"})}
    these["pooled"] = terms.GaussianNLL({":pooler_output": "global_pool.pool"})
    distiller = Distiller(teacher, student.to(DEVICE), example_inputs=x, terms=these)
    out, (last, maps) = student(x, output_hidden_states=True), teacher.forward_intermediates(x)
    patches = adapted(distiller, out.hidden_states[1][:, 5:].mT.unflatten(2, (4, 4)))
    want = half_squares(F.interpolate(patches, 8, mode="bilinear"), maps[1])
    want += half_squares(these["pooled"].adapters["0"](out.pooler_output), last.mean((2, 3)))
    assert_same_step(distiller, distiller(x).loss, want)


def test_swin(timm):
    def swin():  # its first stage is (N, 8, 8, 8)
        sizes = {"embed_dim": 8, "depths": (2, 1), "num_heads": (2, 2), "window_size": 4}
        return timm.models.SwinTransformer(32, **sizes, drop_path_rate=0)

    x = signed(2, 3, 32, 32)
    distiller = one_term(swin, terms.GramAttention(["layers.0", "layers.1"]), x)
    own, theirs = (m.forward_intermediates(x)[1] for m in (distiller.student, distiller.teacher))
    assert_same_step(distiller, distiller(x).loss, reference.gram_attention_loss(own, theirs))


def test_timms_gradient_checkpointing(timm):
    x = signed(2, 3, 32, 32)
    distiller = one_term(lambda: timm.create_model("test_resnet"), terms.NST("layer2"), x)
    want = distiller(x).loss
    distiller.student.set_grad_checkpointing()
    assert_same_step(distiller, distiller(x).loss, want)


def test_question_answering(hf):
    models = [
        hf.BertForQuestionAnswering(hf.BertConfig(**TEXT, **STILL)).to(DEVICE) for _ in range(2)
    ]
    inputs, places = text(), torch.tensor([[1, 0], [4, 2]], device=DEVICE)
    inputs |= {"start_positions": places[0], "end_positions": places[1]}
    these = {
        "own": terms.ModelLoss(),
        "kd": terms.Logits(),
        "end": terms.Logits(output="end_logits"),
    }
    distiller = Distiller(*models, example_inputs=inputs, terms=these)
    theirs, own = (model(**inputs) for model in models)

    def kd(name):
        rows = [kd_rows(own[name][k, :n], theirs[name][k, :n]) for k, n in enumerate((6, 3))]
        return sum(rows) / 2

    want = own.loss + (kd("start_logits") + kd("end_logits")) / 2 + kd("end_logits")
    assert_same_step(distiller, distiller(**inputs).loss, want)


@pytest.mark.parametrize(
    "given", [(), ("decoder_input_ids",), ("decoder_input_ids", "decoder_attention_mask")]
)
def test_t5(given, hf):
    sizes = {"vocab_size": 24, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    teacher, student = (hf.T5ForConditionalGeneration(config).to(DEVICE) for _ in range(2))
    inputs, (labels, real) = text(), text((2, 6)).values()
    inputs["labels"] = labels = labels.masked_fill(real == 0, -100)
    extra = {
        "decoder_input_ids": student.prepare_decoder_input_ids_from_labels(labels),
        "decoder_attention_mask": real,
    }
    inputs |= {name: extra[name] for name in given}
    keys = "decoder.block.0.layer.1.EncDecAttention.k"
    hints = terms.GaussianNLL(["encoder", "decoder", keys])
    these = {"task": terms.CrossEntropy(), "kd": terms.Logits(), "hints": hints}
    distiller = Distiller(teacher, student, example_inputs=inputs, terms=these)

    def by_hand(model):
        out, source = model(**inputs, output_hidden_states=True), inputs["attention_mask"] == 1
        encoded = out.encoder_last_hidden_state[source]
        hidden = (
            encoded,
            out.decoder_hidden_states[-1][real == 1],
            model.get_submodule(keys)(encoded),
        )
        return out.loss, out.logits[real == 1], hidden

    (task, own, own_hidden), (_, theirs, their_hidden) = by_hand(student), by_hand(teacher)
    want = task + kd_rows(own, theirs).mean() + sum(map(half_squares, own_hidden, their_hidden))
    assert_same_step(distiller, distiller(**inputs).loss, want)


def gpt2(hf):
    still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = hf.GPT2Config(
        vocab_size=24, n_embd=8, n_layer=1, n_head=2, initializer_range=0.3, **still
    )
    return hf.GPT2LMHeadModel(config).to(DEVICE)


@pytest.mark.parametrize("side", ["right", "left"])
def test_causal_labels_shifted_or_not(side, hf):
    inputs = {name: x.flip(1) if side == "left" else x for name, x in text().items()}
    distiller = one_term(lambda: gpt2(hf), terms.CrossEntropy(), inputs)
    usual = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    out = distiller.student(**inputs, labels=usual)
    for labels in (usual, inputs["input_ids"]):
        assert_near(distiller(**inputs, labels=labels).loss, out.loss)
    for labels in (F.pad(usual[:, 1:], (0, 1), value=-100), text()["input_ids"]):
        real = inputs["attention_mask"] == 1
        want = F.cross_entropy(out.logits[real], labels[real])
        assert_near(distiller(**inputs, labels=labels).loss, want)


def test_causal_labels_beside_embeddings_need_the_users_word(hf):
    inputs, labels = {"inputs_embeds": signed(2, 6, 8)}, text()["input_ids"]
    with pytest.raises(ValueError, match="shift_labels=True"):
        one_term(lambda: gpt2(hf), terms.CrossEntropy(), inputs)(**inputs, labels=labels)
    said = one_term(lambda: gpt2(hf), terms.CrossEntropy(), inputs, shift_labels=True)
    assert_near(said(**inputs, labels=labels).loss, said.student(**inputs, labels=labels).loss)


def test_the_trainer_with_its_defaults_accumulates_and_saves(hf, tmp_path):
    pytest.importorskip("accelerate")
    ids = text((6,) * 4)["input_ids"].cpu()
    first = one_term(lambda: gpt2(hf), terms.CrossEntropy(), ids).cpu()
    want = copy.deepcopy(first.student)
    want(ids, labels=ids).loss.backward()
    torch.optim.SGD(want.parameters(), 1).step()
    steps = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "max_steps": 1}
    plain = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "use_cpu": True}
    rows = [{"input_ids": row, "labels": row, "note": 0} for row in ids]
    trainer = hf.Trainer(
        first, hf.TrainingArguments(tmp_path, **steps, **plain), train_dataset=rows
    )
    trainer.train()
    torch.testing.assert_close(first.student.state_dict(), want.state_dict())
    assert (tmp_path / "checkpoint-1/model.safetensors").exists()
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(
        want(ids, labels=ids).loss.item(), 1e-4
    )


@pytest.mark.parametrize("teacher", ["another model", "the same without its adapter"])
def test_a_lora_student(teacher, hf):
    peft = pytest.importorskip("peft")
    config = hf.LlamaConfig(**TEXT, num_key_value_heads=2)
    base, other, inputs = (
        hf.LlamaForCausalLM(config).to(DEVICE),
        hf.LlamaForCausalLM(config).to(DEVICE),
        text(),
    )
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    layer = "model.layers.0.self_attn.q_proj"

    class Base(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, **inputs):
            with self.model.disable_adapter():
                return self.model(**inputs)

    if teacher == "another model":
        these = {"kd": terms.Logits(), "it": terms.GaussianNLL(layer)}
        distiller = Distiller(other, base, example_inputs=inputs, terms=these)
        distiller.student = peft.get_peft_model(base, lora)
    else:
        other, student = copy.deepcopy(base), peft.get_peft_model(base, lora)
        these = {
            "kd": terms.Logits(),
            "it": terms.GaussianNLL({layer: f"model.base_model.model.{layer}"}),
        }
        distiller = Distiller(Base(student), student, example_inputs=inputs, terms=these)

    def by_hand(model):
        real, block = inputs["attention_mask"] == 1, model.model.layers[0]
        normed = block.input_layernorm(model.model.embed_tokens(inputs["input_ids"]))
        return model(**inputs).logits[real], block.self_attn.q_proj(normed)[real]

    own, theirs = by_hand(base), by_hand(other)
    want = kd_rows(own[0], theirs[0]).mean() + half_squares(own[1], theirs[1])
    assert_same_step(distiller, distiller(**inputs).loss, want)


def test_retinanet_with_its_own_loss():
    vision = pytest.importorskip("torchvision")
    detection = vision.models.detection

    def retinanet():
        stages = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Conv2d(4, 6, 2, 2))
        backbone = detection.backbone_utils.BackboneWithFPN(stages, {"0": "0", "1": "1"}, [4, 6], 4)
        anchors = detection.anchor_utils.AnchorGenerator(((8,), (16,), (32,)), ((1,),) * 3)
        return detection.RetinaNet(backbone, 3, 32, 32, anchor_generator=anchors).to(DEVICE)

    pictures, box = list(signed(2, 3, 32, 32)), torch.tensor([[4.0, 4, 20, 20]], device=DEVICE)
    targets = [{"boxes": box, "labels": torch.tensor([1], device=DEVICE)}] * 2
    head = "head.classification_head.cls_logits"
    these = {"own": terms.ModelLoss(), "it": terms.GaussianNLL(["backbone.fpn", head], weight=50)}
    distiller = Distiller(retinanet(), retinanet(), example_inputs=(pictures,), terms=these)

    def levels(model):
        maps, classify = (
            list(model.backbone(model.transform(pictures)[0].tensors).values()),
            model.head.classification_head,
        )
        return maps + [classify.cls_logits(classify.conv(each)) for each in maps]

    for call in (distiller(pictures, targets), distiller(pictures, labels=targets)):
        hints = sum(map(half_squares, levels(distiller.student), levels(distiller.teacher)))
        want = sum(distiller.student(pictures, targets).values()) + 50 * hints
        assert_same_step(distiller, call.loss, want)


def test_segmentation_with_a_pixel_mask():
    vision = pytest.importorskip("torchvision")

    def fcn():
        layers = nn.Sequential(nn.Conv2d(3, 4, 4, 4))
        backbone = vision.models._utils.IntermediateLayerGetter(layers, {"0": "out"})
        return vision.models.segmentation.FCN(backbone, nn.Conv2d(4, 3, 1)).to(DEVICE)

    x, labels = signed(2, 3, 16, 16), torch.randint(3, (2, 16, 16), device=DEVICE)
    mask = torch.ones_like(labels, dtype=torch.bool)
    mask[1, :, 6:] = False
    these = {
        "task": terms.CrossEntropy(),
        "kd": terms.Logits(),
        "it": terms.GaussianNLL("backbone"),
    }
    distiller = Distiller(fcn(), fcn(), example_inputs=x, terms=these)
    models, cells = (distiller.student, distiller.teacher), F.max_pool2d(mask.float(), 4) > 0
    own, theirs = (model(x)["out"].movedim(1, -1)[mask] for model in models)
    maps = [model.backbone(x)["out"].movedim(1, -1)[cells] for model in models]
    want = F.cross_entropy(own, labels[mask]) + kd_rows(own, theirs).mean() + half_squares(*maps)
    assert_same_step(distiller, distiller(x, labels=labels, mask=mask).loss, want)


def test_the_package_imports_none_of_them():
    libraries = "{'timm', 'transformers', 'peft', 'torchvision'}"
    code = f"import sys, kdkernels; sys.exit(sorted({libraries} & set(sys.modules)) or None)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
