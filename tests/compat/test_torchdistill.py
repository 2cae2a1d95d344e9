"""Our classes inside the real torchdistill, chosen by its config."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn

pytest.importorskip("torchdistill")
from torchdistill.common.main_util import import_dependencies
from torchdistill.core.distillation import DistillationBox
from torchdistill.losses.registry import get_mid_level_loss

from tests.support import DEVICE, assert_near, signed

import_dependencies([{"name": "kdkernels.compat.torchdistill"}])
LOGITS = {
    f"{side}_module_{key}": value
    for side in ("student", "teacher")
    for key, value in (("path", "."), ("io", "output"))
}


def network(width):
    layers = {
        "a": nn.Sequential(nn.Conv2d(2, width, 3), nn.ReLU()),
        "b": nn.Sequential(nn.Conv2d(width, width, 3), nn.ReLU()),
        "head": nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 5)),
    }
    return nn.Sequential(OrderedDict(layers)).to(DEVICE)


def pairs(prefix=""):
    return {
        name: {
            "student": {"path": prefix + name, "io": "output"},
            "teacher": {"path": name, "io": "output"},
            "weight": weight,
        }
        for name, weight in (("a", 1), ("b", 0.5))
    }


def config(name, prefix):
    criteria = {
        "kd": ("KDLoss", {**LOGITS, "temperature": 4, "alpha": 0.3}),
        "at-code": ("ATLoss", {"at_pairs": pairs()}),
        "at-paper": ("ATLoss", {"at_pairs": pairs(), "mode": "paper"}),
        "vid": ("VIDLoss", {"feature_pairs": pairs("regressor_dict.")}),
    }
    key, kwargs = criteria[name]
    teacher = {
        "forward_hook": {"input": [], "output": ["a", "b"]},
        "forward_proc": "forward_batch_only",
    }
    student = copy.deepcopy(teacher)
    if name == "vid":
        sizes = {
            "in_channels": 3,
            "middle_channels": 4,
            "out_channels": 6,
            "eps": 1e-5,
            "init_pred_var": 5.0,
        }
        regressors = {
            k: {"kwargs": sizes, "io": "output", "path": f"student_model.{k}"} for k in "ab"
        }
        wrapper = {
            "key": f"{prefix}VariationalDistributor4VID",
            "kwargs": {"regressors": regressors},
        }
        student["auxiliary_model_wrapper"] = wrapper
        student["forward_hook"]["output"] = [
            f"{part}.{k}" for part in ("student_model", "regressor_dict") for k in "ab"
        ]
    term = {"criterion": {"key": prefix + key, "kwargs": kwargs}, "weight": 2}
    return {
        "num_epochs": 1,
        "teacher": teacher | {"requires_grad": False},
        "student": student,
        "optimizer": {"key": "SGD", "kwargs": {"lr": 0.1, "momentum": 0.9}},
        "criterion": {"key": "WeightedSumLoss", "kwargs": {"sub_terms": {name: term}}},
    }


def train(settings):
    torch.manual_seed(0)
    box = DistillationBox(
        network(6), network(3), {}, settings, torch.device(DEVICE), None, False, 1
    )
    losses = []
    for _ in range(4):
        losses.append(box.forward_process(signed(4, 2, 7, 7), torch.arange(4, device=DEVICE), {}))
        box.post_forward_process(loss=losses[-1])
    return torch.stack(losses).detach(), box


@pytest.mark.parametrize("name", ["kd", "at-code", "at-paper", "vid"])
def test_training_gives_the_same_losses_and_weights(name, backend):
    (their_losses, theirs), (our_losses, ours) = (
        train(config(name, p)) for p in ("", "kdkernels.")
    )
    assert type(ours.criterion.term_dict[name][0]).__module__ == "kdkernels.compat.torchdistill"
    assert_near(our_losses, their_losses)
    torch.testing.assert_close(ours.student_model.state_dict(), theirs.student_model.state_dict())
    assert their_losses[0] != their_losses[-1]


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("shape", [(4, 5), (4, 5, 3)])
@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 0},
        {"alpha": 0.5, "beta": 2},
        {"alpha": 0.5, "reduction": "mean"},
        {"alpha": 0.5, "reduction": "sum"},
        {"alpha": 0.5, "label_smoothing": 0.1},
        {"alpha": 0.5, "ignore_index": 1},
    ],
)
def test_kd_options(shape, labelled, options, backend):
    io = [{".": {"output": signed(*shape).double()}} for _ in range(2)]
    targets = torch.randint(5, (4, *shape[2:]), device=DEVICE) if labelled else None
    kwargs = {**LOGITS, "temperature": 3, **options}
    ours, theirs = (
        get_mid_level_loss({"key": key, "kwargs": kwargs}) for key in ("kdkernels.KDLoss", "KDLoss")
    )
    assert_near(ours(*io, targets), theirs(*io, targets), 1e-9)
