"""`make validate` and `make report`, at tiny sizes and with no git on the path."""

import json
import shutil
import sys

import pytest

from benchmarks import ledger, publish, report, validate
from tests.support import DEVICE, ROOT

pytestmark = [
    pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU it takes minutes"),
    pytest.mark.xdist_group("validate"),
]


def run_validate(out, *options):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        patch.setenv("PATH", "")
        patch.delenv("PYTEST_XDIST_WORKER", raising=False)
        patch.setattr(sys, "argv", ["validate", f"--out={out}", *options])
        return validate.main()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("validate")
    assert run_validate(out, "--minutes=0.001") == 2
    assert run_validate(out) == 0
    return next(out.iterdir())


def test_a_rerun_does_only_what_is_missing_and_keeps_the_rest(run, tmp_path, capsys):
    again = shutil.copytree(run, tmp_path / run.name)
    lines = (again / "tests.jsonl").read_text().splitlines()
    timed = [line for line in lines if "headline speed" in line]
    kept = [line for line in lines if line not in timed[-2:]]  # one case, and the stage's end
    (again / "tests.jsonl").write_text("\n".join(kept) + "\n")
    assert run_validate(tmp_path, "--minutes=0") == 2
    assert f"headline speed: unfinished ({len(timed) - 2} passed)" in capsys.readouterr().out
    assert run_validate(tmp_path) == 0
    before, after = (report.rows(each / "speed.jsonl") for each in (run, again))
    assert (after[:-1], after[0]["commit"]) == (before, "")


def test_a_failure_is_the_verdict_even_if_the_time_runs_out(tmp_path):
    ledger.write(tmp_path / "tests.jsonl", "accuracy", "a test", "failed")
    assert ledger.verdict(tmp_path / "tests.jsonl", "accuracy") == "FAILED (1 failed)"


def test_any_row_may_be_missing(run, tmp_path):
    machine, *rows = (run / "speed.jsonl").read_text().splitlines()
    for gone in ("ours", "eager", ""):
        left = [row for row in rows if not json.loads(row)["contender"].startswith(gone)]
        (tmp_path / "speed.jsonl").write_text("\n".join([machine, *left]))
        assert ("kd 7x1001" in report.table(tmp_path / "speed.jsonl")) == (gone == "eager")


def test_runs_in_one_file_are_pooled(run, tmp_path):
    machine, *rows = report.rows(run / "speed.jsonl")
    runs = [row | {"microseconds": [time]} for time in (1, 5, 90) for row in rows]
    (tmp_path / "speed.jsonl").write_text("\n".join(map(json.dumps, [machine, *runs])))
    assert {each.microseconds for each in report.read(tmp_path / "speed.jsonl")[1]} == {5}


def test_only_a_gpu_run_reaches_the_docs(run, tmp_path, monkeypatch):
    results = shutil.copytree(publish.RESULTS, tmp_path / "results", ignore=lambda *_: ["gpu"])
    monkeypatch.setattr(publish, "RESULTS", results)
    publish.keep(run)
    assert "not been run or timed on a GPU" in publish.filled(ROOT / "README.md")
    relabelled = shutil.copytree(run, tmp_path / "run") / "speed.jsonl"
    machine, *rows = report.rows(relabelled)
    relabelled.write_text("\n".join(map(json.dumps, [machine | {"device": "Test card"}, *rows])))
    publish.keep(relabelled.parent)
    readme, page = map(publish.filled, publish.PAGES)
    assert "have run on: Test card" in readme
    assert "on a GPU.**" not in readme + page
    assert all(text in page for text in ("kd 7x1001", "| accuracy", "unfinished"))
