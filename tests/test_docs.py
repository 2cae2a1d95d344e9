"""The code in the docs runs, and their tables are those of the committed results."""

import re

import pytest

from benchmarks import publish
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def recipes():
    for page in PAGES:
        for k, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)):
            slow = page.name == "models.md" or "from_pretrained(" in block  # they download
            yield pytest.param(block, id=f"{page.stem}-{k}", marks=[pytest.mark.sweep] * slow)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("block", list(recipes()))
def test_each_recipe_runs_by_itself(block, tmp_path, monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.chdir(tmp_path)
    if "init_process_group" in block:
        one_rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        for name, value in one_rank.items():
            monkeypatch.setenv(name, value)
    names = {}
    exec(compile(block, "the docs", "exec"), names)
    if "trainer" in names:
        assert names["trainer"].state.global_step
    elif "distiller" in names and "backward" in block:
        grads = [each.grad for each in names["distiller"].parameters() if each.grad is not None]
        assert grads
        assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [each for each in targets if not (page.parent / each).exists()] == []


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_tables_match_the_results(page):
    assert publish.filled(page) == page.read_text(), "run `make report`"
