"""`make mutants`: plant one plausible bug at a time in a copy, and see the tests fail."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
CONTRACT, VID, KD, GRAM = (
    "tests/test_contract.py",
    *(f"tests/functional/test_{name}.py" for name in ("vid", "kd", "gram")),
)

# The bug, its file, the right code, the wrong code, and the tests to run.
MUTANTS = [
    (
        "a stale guess",
        "kernels/one_pass.py",
        "used = tl.load(record)",
        "used = tl.load(entry)",
        CONTRACT,
    ),
    (
        "a guess never checked",
        "kernels/one_pass.py",
        "(used != upstream) | (1 / used != 1 / upstream)",
        "used != used",
        CONTRACT,
    ),
    (
        "one upstream for all layers",
        "kernels/one_pass.py",
        "layer * request.per_layer",
        "0",
        CONTRACT,
    ),
    (
        "a dropped bounds mask",
        "kernels/vid_kernel.py",
        "tl.where(present, loss, 0.0)",
        "loss",
        CONTRACT,
    ),
    (
        "NaN under weight 0",
        "kernels/vid_kernel.py",
        "tl.where(weight == 0, 0.0, value * weight)",
        "value * weight",
        VID,
    ),
    (
        "a missing softplus slope",
        "kernels/vid_kernel.py",
        "precision) * slope",
        "precision)",
        CONTRACT,
    ),
    ("32-bit offsets", "kernels/layout.py", "reach < 2**30", "True", CONTRACT),
    (
        "a sum not rescaled",
        "kernels/kd_kernel.py",
        "t_sum = t_sum * t_fade +",
        "t_sum = t_sum +",
        KD,
    ),
    ("0 times -inf", "kernels/kd_kernel.py", "tl.where(q == 0, 0.0, q * u)", "q * u", KD),
    (
        "mirror tiles not counted",
        "kernels/gram_tiles.py",
        "tl.where(i == j, 1.0, 2.0)",
        "1.0",
        GRAM,
    ),
    (
        "no exact form",
        "kernels/gram_thin.py",
        "terms <= thin.cancellation * squares",
        "terms >= 0",
        GRAM,
    ),
    (
        "float16 weights not lifted",
        "kernels/gram_tiles.py",
        "16384.0 / tl.maximum(largest, 1e-30)",
        "1.0 + 0 * largest",
        GRAM,
    ),
    (
        "a buffer used twice",
        "kdkernels/autograd.py",
        "call, ctx.call = ctx.call, None",
        "call = ctx.call",
        CONTRACT,
    ),
    (
        "no second derivative",
        "kdkernels/autograd.py",
        "call is not None and not torch.is_grad_enabled()",
        "call is not None",
        CONTRACT,
    ),
]


def pytest_status(folder, *tests):
    chosen = "not any_shape and not torch and not grows"
    command = [sys.executable, "-m", "pytest", "-x", "-q", *tests, "-k", chosen]
    return subprocess.run(command, cwd=folder, capture_output=True).returncode


def is_caught(file, right, wrong, tests):
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy")
        shutil.copytree(ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs"))
        source = (copy / file).read_text()
        assert source.count(right) == 1, f"{file} no longer has {right!r} exactly once"
        (copy / file).write_text(source.replace(right, wrong))
        return pytest_status(copy, tests) == 1


if __name__ == "__main__":
    assert pytest_status(ROOT, CONTRACT, VID, KD, GRAM) == 0, "the tests fail with no bug planted"
    caught = 0
    for name, *mutant in MUTANTS:
        caught += (found := is_caught(*mutant))
        print(f"{'caught' if found else 'SURVIVED':8}  {name}", flush=True)
    print(f"{caught} of {len(MUTANTS)} caught")
    sys.exit(caught < len(MUTANTS))
