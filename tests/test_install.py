"""The package as it is shipped. `make installs` also tries it in fresh environments."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch

from kdkernels import __main__ as command_line
from kdkernels import accuracy
from tests.support import DEVICE, ROOT


def python(*arguments, cwd, path=ROOT):
    environment = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("TRITON_INTERPRET", "PYTEST_"))
    }
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=environment | {"PYTHONPATH": str(path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_wheel_built_from_the_sdist_runs_the_demo(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT,
        source,
        symlinks=True,
        ignore=shutil.ignore_patterns(".*", "runs", "build", "dist", "*.egg-info"),
    )
    python("-m", "build", "--no-isolation", cwd=source, path="")
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
        names = wheel.namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"kdkernels"}
    shipped = {
        "py.typed",
        "demo/data/fashion_subset.LICENSE",
        *(f"kernels/{p.name}" for p in ROOT.glob("kernels/*.py")),
    }
    assert {f"kdkernels/{name}" for name in shipped} <= set(names)
    printed = python(
        "-m", "kdkernels", "demo", "--steps=3", "--teacher-steps=3", cwd=tmp_path, path=site
    )
    assert all(text in printed for text in ("student, KD + VID", "gram_attention_loss"))
    assert ("portable path" in printed) == (DEVICE == "cpu")
    beside = "import kdkernels.kernels.vid; from transformers import BertModel; print(kdkernels)"
    assert python("-c", beside, cwd=tmp_path, path=site).count(str(site)) == 1


def test_importing_touches_neither_triton_nor_a_gpu(tmp_path):
    code = "import sys, torch, kdkernels.compat\n"
    code += "print('triton' in sys.modules, torch.cuda.is_initialized())"
    assert python("-c", code, cwd=tmp_path) == "False False\n"


def test_without_triton(tmp_path):
    code = """if True:
        import sys; sys.modules["triton"] = None
        import pytest, torch, kdkernels.check
        assert kdkernels.check.run(torch.device("cpu"))
        with pytest.raises(RuntimeError, match="pip install triton"), kdkernels.backend("triton"):
            pass
    """
    assert "portable path (Triton is not installed)" in python("-c", code, cwd=tmp_path)


@pytest.mark.parametrize("error", [1e-2, float("inf")])
def test_check_fails_when_a_kernel_is_out_of_bounds(error, monkeypatch, capsys):
    monkeypatch.setattr(
        accuracy, "errors", lambda name, *_: accuracy.Errors(0, error if name == "kd_loss" else 0)
    )
    monkeypatch.setattr(sys, "argv", ["kdkernels", "check"])
    assert command_line.main() == 1
    assert capsys.readouterr().out.count("OUT OF BOUNDS") == 6


def test_the_error_measure_sees_nan_and_a_wrong_zero():
    one = torch.ones(2, dtype=torch.float64)
    assert accuracy.relative_error(one * torch.nan, one) > 1
    assert accuracy.relative_error(one, one * 0) > 1
    assert accuracy.relative_error(one * 1.5, one) == 0.5


def test_the_gpu_validation_runs_at_tiny_sizes(tmp_path):
    if DEVICE != "cpu":
        pytest.skip("on a GPU it takes minutes")
    printed = python("-m", "benchmarks.validate", f"--out={tmp_path}", cwd=ROOT)
    assert printed.count(": done") == 4
    assert "geometric mean" in printed
    assert "45 of 45 within bounds" in (tmp_path / "check.log").read_text()
    assert '"commit"' in (tmp_path / "sweep.jsonl").read_text()
