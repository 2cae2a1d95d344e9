import pytest

from kdkernels.kernels.runtime import tuning


@pytest.fixture(autouse=True)
def settings_of_the_loss(request):
    loss = getattr(request.node, "callspec", None) and request.node.callspec.params.get("loss")
    with tuning.force((loss and loss.settings) or tuning.forced):
        yield


@pytest.fixture(autouse=True)
def sliced(small_slices):
    """Three samples are then a slice of two and a slice of one."""
