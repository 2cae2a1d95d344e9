"""Bad input gets an error that names the cause, from `functional` and `reference` alike."""

import inspect

import numpy as np
import pytest
import torch

import kdkernels
from kdkernels import functional, reference
from tests.support import assert_near, signed

x = torch.ones
LABELS = torch.tensor([0, 7])

REFUSED = [
    ("vid_loss", (x(2, 3, 4), x(3, 1), x(2, 1, 4)), {}, r"\(2, 3, 4\).*\(2, 1, 4\).*VIDLoss"),
    ("vid_loss", (x(2, 3, 4), x(3), x(2, 3, 4)), {}, r"\(3,\).*\(2, 3, 4\).*\(C, 1, 1\)"),
    ("vid_loss", ([x(2)] * 2, [x(2)], [x(2)] * 2), {}, "2 layers.*raw_var 1"),
    ("vid_loss", (x(2, 3), 0.0, x(2, 3)), {"weight": x(2)}, r"\(2,\).*\(2, 3\)"),
    ("vid_loss", (x(2), 0.0, x(2)), {"weight": -x(2)}, "negative"),
    ("vid_loss", (x(2), 0.0, x(2)), {"floor": -1}, "floor"),
    ("vid_loss", (x(2), 0.0, x(2)), {"reduction": "batchmean"}, "unknown reduction"),
    ("vid_loss", ([x(2)] * 2, 0.0, [x(2)] * 2), {"reduction": "none"}, "one layer"),
    ("packed_vid_loss", (x(2, 5), x(2, 3)), {}, "twice"),
    ("gaussian_nll_loss", (x(2, 3), x(2, 4), 1.0), {}, "must broadcast"),
    ("gaussian_nll_loss", (x(2), x(2), -1.0), {}, "negative"),
    ("gaussian_nll_loss", (x(2), x(2), torch.tensor([1, -1e-9])), {}, "negative"),
    ("gram_loss", (x(2, 3, 4), x(2, 5, 4)), {}, r"\(2, 3, 4\).*\(2, 5, 4\).*1x1"),
    ("gram_loss", (x(2, 3, 4), x(1, 3, 4)), {}, "one N"),
    ("gram_loss", (x(2), x(2)), {}, r"\(N, C, \.\.\.\)"),
    ("gram_loss", ([], []), {}, "not empty"),
    ("gram_attention_loss", ([x(2, 3)] * 2, [x(2, 3)] * 3), {}, "2 layers.*teacher 3"),
    ("kd_loss", (x(2, 3, 4), x(2, 3, 4)), {}, "need dim"),
    ("kd_loss", (x(2, 3), x(2, 3)), {"dim": 2}, "no axis"),
    ("kd_loss", (x(2, 3), x(1, 3)), {}, r"\(2, 3\).*\(1, 3\)"),
    ("kd_loss", (x(2, 1), x(2, 1)), {}, r"one class.*binary=True"),
    ("kd_loss", (x(2, 3), x(2, 3)), {"kd_weight": x(2)}, "kd_weight must be one value"),
    ("kd_loss", (x(2, 3), x(2, 3)), {"kd_weight": torch.inf}, "kd_weight must be finite"),
    ("attention_transfer_loss", (x(2, 3), -x(2, 3), 1.5), {}, "negative.*no real power"),
    ("kd_loss", (x(2, 3), x(2, 3), 0), {}, "above 0"),
    ("kd_loss", (x(2, 3), x(2, 3), x(2)), {}, "one value"),
    ("kd_loss", (x(2, 3), x(2, 3)), {"labels": LABELS}, "from 0 to 2"),
    ("kd_loss", (x(2, 3), x(2, 3)), {"labels": x(2, 3)}, "integer class indices"),
    ("attention_transfer_loss", (x(2, 3, 4, 6), x(2, 3, 6, 4)), {}, "pool"),
    ("attention_transfer_loss", (x(2, 3), x(2, 3), 0.5), {}, "p must"),
    ("attention_transfer_loss", (x(2, 3), x(2, 3)), {"variant": "x"}, "unknown variant"),
    ("nst_loss", (x(2, 3, 4), x(2, 3, 5)), {}, "pool"),
    ("patch_gram_loss", (x(2, 3, 4), x(2, 5, 3)), {}, "pool"),
    ("patch_gram_loss", (x(2, 3, 4),) * 2, {"weight": x(2, 3)}, r"broadcast to \(2, 4\)"),
    ("patch_gram_loss", (x(2, 3, 4),) * 2, {"weight": x(2, 4) / 2}, "neither 0 nor 1"),
    ("similarity_loss", (x(2, 3), x(3, 3)), {}, "one N"),
    ("fsp_loss", ([x(2, 3, 4)], [x(2, 3, 4)]), {}, "two or more"),
    ("fsp_loss", ([x(2, 3, 4), x(2, 3, 2)],) * 2, {}, "pool"),
]


@pytest.mark.parametrize("module", [functional, reference])
@pytest.mark.parametrize(("name", "args", "kwargs", "message"), REFUSED)
def test_refused(module, name, args, kwargs, message):
    with pytest.raises(ValueError, match=message):
        getattr(module, name)(*args, **kwargs)


def test_what_is_no_tensor():
    with pytest.raises(TypeError, match="tensors or lists"):
        functional.gram_loss(x(2, 3).numpy(), x(2, 3))
    with pytest.raises(TypeError, match=r"\.logits"):
        functional.kd_loss({"logits": x(2, 3)}, x(2, 3))


@pytest.mark.parametrize("name", ["weight", "labels"])
def test_a_weight_or_labels_that_are_no_tensor(name):
    with pytest.raises(TypeError, match=f"{name} must be a tensor"):
        functional.kd_loss(x(2, 3), x(2, 3), **{name: 1})


def test_variances_in_a_parameter_list():
    variances = torch.nn.ParameterList([x(3), x(2)])
    layers = [x(2, 3), x(2, 2)]
    assert functional.vid_loss(layers, variances, layers) == functional.vid_loss(
        layers, list(variances), layers
    )


def test_integers_count_as_their_values():
    teacher = torch.arange(6).view(1, 2, 3)
    assert functional.gram_loss(x(1, 2, 3), teacher) == functional.gram_loss(
        x(1, 2, 3), teacher.float()
    )


@pytest.mark.parametrize("real", [np.float16, np.float32, np.float64, np.array])
def test_numpy_scalars_count_as_numbers(real, backend):
    student, teacher = signed(3, 4, 2), signed(3, 4, 2)
    labels = torch.tensor([[1, 7], [0, 3], [2, 7]], device=student.device)

    def losses(real, whole):
        numbers = {"kd_weight": real(0.5), "ce_weight": real(0.25), "ignore_index": whole(7)}
        return [
            functional.kd_loss(student, teacher, real(2.0), dim=whole(1), labels=labels, **numbers),
            functional.vid_loss(student, real(0.5), teacher, floor=real(0.25)),
            functional.gaussian_nll_loss(student, teacher, real(0.5), whole(1), real(0.75)),
            functional.attention_transfer_loss(student, teacher, real(3.0)),
            functional.attention_transfer_loss(student, teacher, whole(2), per_layer=whole(1) > 0),
        ]

    assert_near(losses(real, np.int64), losses(float, int))


def test_an_unknown_backend():
    with pytest.raises(ValueError, match="'triton' or 'torch'"), kdkernels.backend("cuda"):
        pass


@pytest.mark.parametrize("name", [name for name in vars(functional) if name.endswith("_loss")])
def test_the_reference_has_the_same_signature(name):
    assert inspect.signature(getattr(functional, name)) == inspect.signature(
        getattr(reference, name)
    )
