import signal
import socket

import pytest
from hypothesis import HealthCheck, settings

from repotool.gpus import visible_gpus

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and would pass that on to the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (item.config.option.markexpr == "gpu" and visible_gpus()):
        pytest.skip("needs an NVIDIA GPU, and `pytest -m gpu`")


@pytest.fixture
def closed_port():
    """Bound, so that no other test's server can be given it, and not listening."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture(autouse=True, scope="session")
def _hide_gpus(pytestconfig):
    """Ordinary tests take the same paths on every machine. `pytest -m gpu` runs those that use the card."""
    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.option.markexpr != "gpu":
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield
