"""`make mutants`: plant one plausible bug at a time in a copy, and see the tests fail."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
CONTRACT, VID, KD, GRAM = (
    "tests/contract",
    *(f"tests/losses/test_{name}.py" for name in ("vid", "kd", "gram")),
)
VALUES = "tests/contract/test_values.py"
EMULATED = "tests/kernels/test_compiled_values.py"
VARIANTS = "tests/kernels/test_variants.py"

# For each file: the bug, the right code, the wrong code, and the tests to run.
MUTANTS = {
    "kernels/runtime/one_pass.py": [
        ("a stale guess", "used = tl.load(record)", "used = tl.load(entry)", CONTRACT),
        (
            "a guess never checked",
            "(used != upstream) | (1 / used != 1 / upstream)",
            "used != used",
            CONTRACT,
        ),
        ("a record read too early", "            tl.debug_barrier()\n", "", EMULATED),
    ],
    "kernels/runtime/launch.py": [
        ("one upstream for all layers", "upstream += slot.upstream", "pass", CONTRACT),
        ("a grid of two axes", "(task.programs, 1, 1)", "(task.programs, 2, 1)", CONTRACT),
    ],
    "kernels/runtime/layout.py": [
        (
            "32-bit offsets for a batch",
            "not rows or rows[0] == 0",
            "False",
            VALUES,
        ),
        ("32-bit offsets in a sample", "reach < 2**30", "True", VALUES),
        ("alignment by the batch", "length //= batch", "pass", VARIANTS),
    ],
    "kernels/vid/kernel.py": [
        ("a dropped bounds mask", "tl.where(present, loss, 0.0)", "loss", CONTRACT),
        ("NaN under weight 0", "tl.where(weight == 0, 0.0, value * weight)", "value * weight", VID),
        ("a missing softplus slope", "precision) * slope", "precision)", CONTRACT),
    ],
    "kernels/kd/kernel.py": [
        ("0 times -inf", "tl.where(p == 0, 0.0, p * x)", "p * x", KD),
    ],
    "kernels/kd/rows.py": [
        ("a sum not rescaled", "sums.teacher * t_rescale,", "sums.teacher,", KD),
        ("a row's ends left out", "if plan.PEELED:", "if plan.PEELED and STEP == _add:", KD),
        ("x / x taken for 1", "s_sum == t_sum, 0.0", "s_sum < 0, 0.0", EMULATED),
    ],
    "kernels/gram/tiles.py": [
        ("NST without its projection", "product - units * along[None, :]", "product", VALUES),
        ("mirror tiles not counted", "tl.where(place.mirrored, 2.0, 1.0)", "1.0", GRAM),
        ("float16 not scaled", "16384.0 / tl.maximum(largest, 1e-30)", "1.0 + 0 * largest", GRAM),
    ],
    "kernels/gram/thin.py": [
        (
            "a tile overwritten under wgmma",
            "tl.program_id(0) >= 0",
            "tl.full((), 1, tl.int1)",
            EMULATED,
        ),
    ],
    "kernels/gram/exact.py": [
        ("no exact form", "terms <= plan.saved.cancellation * squares", "terms >= 0", GRAM),
    ],
    "kdkernels/core/loss.py": [
        (
            "a copied scratch trusted",
            " and state.untyped_storage().nbytes() == call.scratch.nbytes",
            "",
            "tests/kernels/test_traffic.py",
        ),
        ("a buffer used twice", "call, ctx.call = ctx.call, None", "call = ctx.call", CONTRACT),
        (
            "no second derivative",
            "call is not None and not torch.is_grad_enabled()",
            "call is not None",
            CONTRACT,
        ),
    ],
}


def pytest_status(folder, tests):
    """Only tests that `make test` runs, and of those the quick ones on the kernels."""
    chosen = "-m", "not sweep", "-k", "not (any_shape or torch or grows or sharded)"
    emulate = {"KDKERNELS_EMULATE": "sm_90"} if tests in (EMULATED, VARIANTS) else {}
    command = [sys.executable, "-m", "pytest", "-x", "-q", "-n", "auto", tests, *chosen]
    environment = os.environ | emulate | {"PYTHONPATH": str(folder)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.returncode, "\nFAILED " in done.stdout


def is_caught(file, right, wrong, tests):
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy")
        shutil.copytree(ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs"))
        source = (copy / file).read_text()
        assert source.count(right) == 1, f"{file} no longer has {right!r} exactly once"
        (copy / file).write_text(source.replace(right, wrong))
        return pytest_status(copy, tests)[1]


if __name__ == "__main__":
    planted = [(file, *mutant) for file, mutants in MUTANTS.items() for mutant in mutants]
    for tests in {each[-1] for each in planted}:
        assert pytest_status(ROOT, tests)[0] == 0, f"{tests} fails with no bug planted"
    caught = 0
    for file, name, *mutant in planted:
        caught += (found := is_caught(file, *mutant))
        print(f"{'caught' if found else 'SURVIVED':8}  {name}", flush=True)
    print(f"{caught} of {len(planted)} caught")
    sys.exit(caught < len(planted))
