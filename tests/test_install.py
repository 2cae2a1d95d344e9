"""The package as it is shipped. `make installs` also tries it in fresh environments."""

import shutil
import zipfile

import pytest

from tests.support import DEVICE, ROOT, python


def test_a_wheel_built_from_the_sdist_runs_the_demo(tmp_path):
    pytest.importorskip("build")
    pytest.importorskip("transformers")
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
        "cli/demo/data/fashion_subset.LICENSE",
        *(str(p.relative_to(ROOT)) for p in ROOT.glob("kernels/**/*.py")),
    }
    assert {f"kdkernels/{name}" for name in shipped} <= set(names)
    printed = python(
        "-m", "kdkernels", "demo", "--steps=3", "--teacher-steps=3", cwd=tmp_path, path=site
    )
    assert all(text in printed for text in ("student, KD + VID", "gram_attention_loss"))
    assert ("portable path" in printed) == (DEVICE == "cpu")
    beside = (
        "import kdkernels.kernels.vid.plan; from transformers import BertModel; print(kdkernels)"
    )
    assert python("-c", beside, cwd=tmp_path, path=site).count(str(site)) == 1


def test_importing_touches_neither_triton_nor_a_gpu(tmp_path):
    code = "import sys, torch, kdkernels.compat\n"
    code += "print('triton' in sys.modules, torch.cuda.is_initialized())"
    assert python("-c", code, cwd=tmp_path) == "False False\n"


def test_without_triton(tmp_path):
    code = """if True:
        import sys; sys.modules["triton"] = None
        import pytest, torch, kdkernels.cli.check
        assert kdkernels.cli.check.run(torch.device("cpu"))
        with pytest.raises(RuntimeError, match="pip install triton"), kdkernels.backend("triton"):
            pass
    """
    assert "portable path (Triton is not installed)" in python("-c", code, cwd=tmp_path)
