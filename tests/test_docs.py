"""The code in the docs runs, and their tables are those of the committed results."""

import re

import pytest
import torch

import kdkernels
from benchmarks import publish
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODELS = ROOT / "docs/models.md"


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [x for x in PAGES if python_blocks(x) and x != MODELS], ids=lambda page: page.name
)
def test_the_code_runs(page):
    models = pytest.importorskip("torchvision.models")
    names = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "kdkernels": kdkernels}
    names |= {name: torch.randn(2, 3, 4) for name in ("mean", "raw_var", "teacher")}
    names |= {"images": torch.randn(2, 3, 64, 64), "labels": torch.tensor([1, 2])}
    names |= {name: models.resnet18(num_classes=10) for name in ("teacher_model", "student_model")}
    for block in python_blocks(page):
        exec(compile(block, page.name, "exec"), names)
    grads = [each.grad for each in names["student_model"].parameters() if each.grad is not None]
    assert all(grad.isfinite().all() for grad in grads)
    assert bool(grads) == ("Distiller(" in page.read_text())


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("number", range(len(python_blocks(MODELS))))
def test_each_recipe_for_a_model_runs_by_itself(number, tmp_path, monkeypatch):
    """They download their models."""
    monkeypatch.chdir(tmp_path)
    block, names = python_blocks(MODELS)[number], {}
    if "init_process_group" in block:
        one_rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        for name, value in one_rank.items():
            monkeypatch.setenv(name, value)
    exec(compile(block, MODELS.name, "exec"), names)
    grads = [each.grad for each in names["distiller"].parameters() if each.grad is not None]
    assert any(grad.abs().sum() > 0 for grad in grads) or names["trainer"].state.global_step


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [each for each in targets if not (page.parent / each).exists()] == []


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_tables_match_the_results(page):
    assert publish.filled(page) == page.read_text(), "run `make report`"
