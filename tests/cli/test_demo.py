import re

import pytest
import torch

from kdkernels.cli import accuracy
from kdkernels.cli.demo import experiment
from tests.support import DEVICE


@pytest.mark.compiled
def test_a_real_batch_through_the_compiled_kernels(capsys, launches):
    experiment.run(torch.device(DEVICE), seeds=[0], teacher_steps=10, steps=5, variances=False)
    rows = re.findall(r"^(\w+_loss) +(\S+) +(\S+)$", capsys.readouterr().out, re.MULTILINE)
    assert [row[0] for row in rows] == ["vid_loss", "gram_attention_loss", "kd_loss"]
    for name, *errors in rows:
        assert accuracy.Errors(*map(float, errors)).within(accuracy.BOUNDS[torch.float32]), name
    if DEVICE == "cpu":
        assert {each.name.split("_")[1] for each in launches} >= {"vid", "gram", "kd"}
