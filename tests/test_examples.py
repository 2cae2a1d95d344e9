"""Each example at a tiny size."""

import os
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
