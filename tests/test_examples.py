"""Each example at a tiny size."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support import CHILDREN, DEVICE, ROOT

# The libraries take seconds to import, so one worker does it, and not while it collects.
pytestmark = pytest.mark.xdist_group("libraries")


@pytest.fixture
def options(tmp_path):
    torchvision, _ = map(pytest.importorskip, ["torchvision", "examples.images"])
    for split in ("train", "val"):
        for name in ("cat", "dog"):
            (tmp_path / split / name).mkdir(parents=True)
            for k in range(4):
                torchvision.utils.save_image(
                    torch.rand(3, 20, 24), tmp_path / split / name / f"{k}.png"
                )
    sizes = ["--epochs=2", "--batch=4", "--size=32", "--workers=0"]
    return [f"--data={tmp_path}", "--teacher=test_resnet", "--untrained-teacher", *sizes]


def run(main, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
    main()


@pytest.mark.parametrize("recipe", ["vid", "gram"])
def test_a_run_killed_while_saving_resumes(recipe, options, tmp_path, monkeypatch):
    images = pytest.importorskip("examples.images")
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    run(images.main, monkeypatch, recipe, *options, "--out", whole)
    save = torch.save

    def die_in_the_second_checkpoint(state, file):
        if len(state.get("history", ())) == 2:
            file.write(b"half a checkpoint")
            raise KeyboardInterrupt
        save(state, file)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", die_in_the_second_checkpoint)
        run(images.main, monkeypatch, recipe, *options, "--out", killed)
    assert len(torch.load(killed / "checkpoint.pt")["history"]) == 1
    run(images.main, monkeypatch, recipe, *options, "--out", killed)
    first, second = (torch.load(folder / "checkpoint.pt") for folder in (whole, killed))
    assert len(second["history"]) == 2
    if DEVICE == "cpu":  # a GPU's convolutions add in no fixed order
        torch.testing.assert_close(first["distiller"], second["distiller"], rtol=0, atol=0)
    assert (killed / "terms.png").read_bytes().startswith(b"\x89PNG")


def test_under_torchrun(options, tmp_path):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [*launcher, ROOT / "examples/images.py", "gram", *options, f"--out={tmp_path}"]
    environment = os.environ | {
        "PYTHONPATH": f"{ROOT}{os.pathsep}{CHILDREN}",
        "CUDA_VISIBLE_DEVICES": "",
    }
    subprocess.run(command, check=True, env=environment, timeout=300)
    models = pytest.importorskip("torchvision.models")
    models.mobilenet_v2(num_classes=2).load_state_dict(torch.load(tmp_path / "student.pt"))


def test_bert(tmp_path, monkeypatch, capsys):
    transformers, bert = map(pytest.importorskip, ["transformers", "examples.bert"])
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    transformers.BertTokenizer(vocab={word: k for k, word in enumerate(words)}).save_pretrained(
        tmp_path
    )
    config = transformers.BertConfig(
        vocab_size=8,
        hidden_size=16,
        num_hidden_layers=4,
        num_attention_heads=2,
        intermediate_size=8,
    )
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_bytes(b"\xef\xbb\xbfa b c a b\r\n\r\nc a\r\n" * 4)
    sizes = "--layers=2", "--width=8", "--batch=4", "--epochs=2"
    run(
        bert.main,
        monkeypatch,
        tmp_path / "text.txt",
        "--teacher",
        tmp_path,
        "--out",
        tmp_path / "out",
        *sizes,
    )
    student = transformers.BertForMaskedLM.from_pretrained(tmp_path / "out")
    assert student.config.hidden_size == 8
    assert all(parameter.isfinite().all() for parameter in student.parameters())
    assert "epoch 2:  task" in capsys.readouterr().out


def test_stray_files_and_a_class_that_validation_lacks(options, tmp_path):
    images = pytest.importorskip("examples.images")
    shutil.rmtree(tmp_path / "val/cat")
    (tmp_path / "train/.ipynb_checkpoints").mkdir()
    for name in ("train/dog/._0.png", "train/dog/notes.txt", "train/.ipynb_checkpoints/0.png"):
        (tmp_path / name).touch()
    training, validation = (images.Folder(tmp_path / split, None) for split in ("train", "val"))
    assert (training.targets, validation.targets) == ([0] * 4 + [1] * 4, [1] * 4)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:200])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "val/dog/9.jpg").touch(), r"1 unreadable.*9\.jpg"),
        (lambda root: cut_short(root / "train/cat/2.png"), r"1 unreadable.*2\.png"),
        (lambda root: (root / "val/bird").mkdir(), "train/ lacks.*bird"),
        (lambda root: shutil.rmtree(root / "val"), "val is no folder"),
        (lambda root: (root / "out").touch(), "--out must be a folder"),
    ],
)
def test_images_refuses_before_training(spoil, message, options, tmp_path, monkeypatch):
    images = pytest.importorskip("examples.images")
    spoil(tmp_path)
    monkeypatch.delattr(images, "recipe")
    with pytest.raises(SystemExit, match=message):
        run(images.main, monkeypatch, "vid", *options, "--out", tmp_path / "out")


def test_more_epochs_stretch_the_schedules(options, tmp_path, monkeypatch):
    images, seen = pytest.importorskip("examples.images"), []

    def note(model, distiller, optimizer, *_):
        seen.append((optimizer.param_groups[0]["lr"], distiller.terms["kd"].temperature().item()))
        return {"task": 1.0}

    monkeypatch.setattr(images, "train_epoch", note)
    for epochs in (1, 2):
        run(images.main, monkeypatch, "gram", *options, f"--epochs={epochs}", "--out", tmp_path)
    assert seen == [pytest.approx((1e-4, 4)), pytest.approx((0.5e-4, 2))]
    with pytest.raises(SystemExit, match="choose a new --out"):
        run(images.main, monkeypatch, "vid", *options, "--out", tmp_path)


@pytest.mark.parametrize(
    ("content", "out", "message"),
    [
        (b"a b", "text.txt", "--out must be a folder"),
        (b"\xff\xfea\x00", "out", "UTF-8"),
        (b"a b", "out", "must be a BERT"),
    ],
)
def test_bert_refuses_before_training(content, out, message, tmp_path, monkeypatch):
    bert, text = pytest.importorskip("examples.bert"), tmp_path / "text.txt"
    text.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run(bert.main, monkeypatch, text, "--teacher", tmp_path, "--out", tmp_path / out)


@pytest.mark.parametrize("stored", [[], ["--top-k=3"]])
def test_causal_lm(stored, tmp_path, monkeypatch, capsys):
    transformers, example = map(pytest.importorskip, ["transformers", "examples.causal_lm"])
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    for name, size in (("teacher", 16), ("student", 8)):  # the teacher's vocabulary is padded
        config = transformers.GPT2Config(vocab_size=size, n_embd=8, n_layer=1, n_head=2)
        transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / name)
        transformers.BertTokenizer(vocab={x: k for k, x in enumerate(words)}).save_pretrained(
            tmp_path / name
        )
    (tmp_path / "text.txt").write_text("a b c " * 60)
    places = [f"--{name}={tmp_path / name}" for name in ("teacher", "student", "out")]
    run(
        example.main,
        monkeypatch,
        tmp_path / "text.txt",
        *places,
        *stored,
        "--length=6",
        "--rate=0.02",
    )
    _, before, after = map(float, re.findall(r"perplexity.*: (\S+)", capsys.readouterr().out))
    assert after < before
    assert (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.vocab_size == 8
    )
