"""Dynamo sees a loss as one operator, and what it then cannot see still holds."""

import shutil

import pytest
import torch
from torch import nn

import kdkernels
from kdkernels import functional, reference
from kdkernels.core.operators import source_digest
from tests.support import ROOT, assert_near, features, learned, python, signed


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


@pytest.mark.parametrize("layers", [list, nn.ParameterList])
def test_dynamo_sees_one_call(layers):
    calls = []

    def spy(module, _):
        calls.extend(node.target for node in module.graph.nodes if node.op.startswith("call"))
        return module

    students = layers([nn.Parameter(features(2, 3, 4)), nn.Parameter(features(2, 5, 4))])
    teachers = features(2, 3, 4), features(2, 5, 4)
    got = compiled(functional.gram_loss, backend=spy)(students, teachers, per_layer=True)
    assert_near(got, reference.gram_loss(students, teachers, per_layer=True))
    assert [each.name() for each in calls] == [f"kdkernels::call.v{source_digest()}"]


def test_other_source_has_other_operators_and_so_misses_the_compilers_cache(tmp_path):
    shutil.copytree(ROOT / "kdkernels", tmp_path / "kdkernels", ignore=lambda *_: ["data"])
    with (tmp_path / "kdkernels" / "losses" / "gram.py").open("a") as file:
        file.write("\n")
    code = "import kdkernels, torch; print(*torch.ops.kdkernels.call.overloads())"
    assert python("-c", code, cwd=tmp_path, path=tmp_path).strip() != f"v{source_digest()}"


def test_bad_arguments_raise_as_they_do_in_eager_mode():
    loss = compiled(lambda s, t, T: 2 * functional.kd_loss(s, t, T), fullgraph=False)
    student, teacher = learned(signed(3, 5)), signed(3, 5)
    for temperature in (2.0, 3.0):  # after which it is a symbol
        assert_near(
            loss(student, teacher, temperature),
            2 * reference.kd_loss(student, teacher, temperature),
        )
    with pytest.raises(ValueError, match=r"temperature must be finite and above 0, not -1"):
        loss(student, teacher, -1.0)
    with pytest.raises(ValueError, match=r"student_logits has shape \(3, 5\)"):
        loss(student, teacher[:2], 2.0)


def test_a_change_of_backend_compiles_again():
    graphs = []

    def keep(module, _):
        graphs.append(module.code)
        return module

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=keep)
    loss = compiled(functional.attention_transfer_loss, backend=backend)
    for name in ("torch", "triton", "torch"):
        with kdkernels.backend(name):
            loss(features(2, 3, 4), features(2, 3, 4))
    assert ["kdkernels.attention.v" in code for code in graphs] == [False, True]


def test_transforms_inside_a_compiled_function():
    def per_sample(loss):
        return torch.func.vmap(torch.func.grad(loss))

    both = features(3, 2, 4, 5), features(3, 2, 4, 5)
    got = compiled(per_sample(functional.gram_loss))(*both)
    assert_near(got, per_sample(reference.gram_loss)(*both))


def test_autocast_reaches_no_product(backend):
    student, teacher = learned(features(2, 70, 64)), features(2, 70, 64)
    with torch.autocast(student.device.type, torch.bfloat16):
        got = compiled(functional.gram_loss)(student, teacher)
    want = reference.gram_loss(student.double(), teacher.double())
    assert_near(got, want)
    assert_near(*[torch.autograd.grad(each, student) for each in (got, want)])


def test_a_number_as_variance_may_change():
    loss, mean, target = compiled(functional.gaussian_nll_loss), signed(3, 4), signed(3, 4)
    for call, variance in enumerate((0.5, 1.5, 2.5)):
        with torch.compiler.set_stance("fail_on_recompile" if call > 1 else "default"):
            got = loss(mean, target, variance)
        assert_near(got, reference.gaussian_nll_loss(mean, target, variance))
