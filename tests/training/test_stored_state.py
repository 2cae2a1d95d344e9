from pathlib import Path

import torch

from tests.training import stored


def test_a_state_of_format_1_loads_whole_and_gives_its_losses():
    saved = torch.load(Path(__file__).with_name("state_v1.pt"))
    modules = stored.modules()
    modules.load_state_dict(saved["state"])
    modules["distiller"].teacher.load_state_dict(saved["teacher"])
    torch.testing.assert_close(modules.state_dict(), saved["state"], rtol=0, atol=0)
    torch.testing.assert_close(stored.outputs(modules), saved["outputs"])
