import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import perf.gpu_telemetry
import repotool.gpus
from perf.endpoint import Endpoint
from perf.gpu_telemetry import MetricsProbe, NvmlProbe, gpu_use, sampling
from perf.measurement import GpuUse
from repotool.errors import RepotoolError
from tests.support.nvml_stand_in import pynvml as stand_in
from tests.support.nvml_stand_in.pynvml import MIB, Card

OWN, CHANGE = "the server's processes", "the device's change from idle"
SERVER, NEIGHBOUR = os.getpid(), os.getppid()
ON_THE_HOST = 2**22 + 1  # Above every process id that Linux gives.


@pytest.fixture
def cards(monkeypatch):
    """Three, with no process on them. The last is full and busy."""
    for module in (perf.gpu_telemetry, repotool.gpus):
        monkeypatch.setattr(module, "pynvml", stand_in)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    cards = [Card(processes={}, percent_busy=20), Card(processes={}, percent_busy=60), Card(7000 * MIB, {}, 100)]
    monkeypatch.setattr(stand_in, "cards", cards)
    return cards


def allocate(card, mib, pid=None):
    card.used += mib * MIB
    card.processes |= {pid: mib * MIB} if pid else {}


def use_during(probe, work=lambda: None):
    with sampling(probe) as samples:
        work()
    return gpu_use(samples)


@pytest.mark.parametrize(
    ("pid", "source"), [(SERVER, OWN), (ON_THE_HOST, CHANGE), (None, CHANGE)], ids=["own", "host", "none"]
)
def test_stand_in_figures_are_of_the_cards_that_the_server_uses(cards, pid, source):
    probe = NvmlProbe(os.getpid)
    allocate(cards[0], 300, pid)
    allocate(cards[1], 200, pid)
    assert use_during(probe) == GpuUse(300, source, 0.4, 240)


@pytest.mark.parametrize(("pid", "source"), [(SERVER, OWN), (ON_THE_HOST, CHANGE)], ids=["own", "host"])
def test_stand_in_tenant_that_grows_on_another_card_is_not_counted(cards, pid, source):
    allocate(cards[2], 1, ON_THE_HOST + 1)
    probe = NvmlProbe(os.getpid)
    allocate(cards[0], 300, pid)
    allocate(cards[2], 900, ON_THE_HOST + 1)
    assert use_during(probe) == GpuUse(300, source, 0.2, 120)


def test_stand_in_server_that_uses_no_gpu_holds_nothing(cards):
    probe = NvmlProbe(os.getpid)
    allocate(cards[0], 300, NEIGHBOUR)
    assert use_during(probe) == GpuUse(0, OWN, None, None)


def test_stand_in_that_gives_no_sizes_of_processes_gives_the_change_of_their_card(cards):
    probe = NvmlProbe(os.getpid)
    allocate(cards[0], 300)
    allocate(cards[2], 900)
    cards[0].processes, cards[0].has_power = {SERVER: None}, False
    assert use_during(probe) == GpuUse(300, CHANGE, 0.2, None)


def test_stand_in_gives_the_fullest_card_in_use_for_anothers_server(cards):
    allocate(cards[1], 100, NEIGHBOUR)
    assert use_during(NvmlProbe()) == GpuUse(600, "the whole device", 0.6, 120)


def test_stand_in_that_cuda_may_not_see_gives_null(cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert use_during(NvmlProbe(os.getpid)) is None


def test_a_remote_servers_gpus_are_read_from_its_metrics():
    class Metrics(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/metrics" else 404)
            self.end_headers()
            for gpu, use in (("a", 0.2), ("b", 0.6)):
                values = {"memory_used_bytes": 1 << 30, "utilization": use, "power_usage": 75.5}
                self.wfile.writelines(f'nv_gpu_{k}{{gpu_uuid="{gpu}"}} {v}\n'.encode() for k, v in values.items())

    with HTTPServer(("127.0.0.1", 0), Metrics) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        use = use_during(MetricsProbe(f"127.0.0.1:{server.server_port}", Endpoint("127.0.0.1", 1)))
        with pytest.raises(RepotoolError, match=r"No metrics at .*404"):
            MetricsProbe(f"127.0.0.1:{server.server_port}/other", Endpoint("127.0.0.1", 1))
        server.shutdown()
    assert (use.memory_mib, use.utilization, use.power_watts) == (1024, pytest.approx(0.4), 151)


@pytest.mark.gpu
def test_a_real_card_shows_an_allocation():
    torch = pytest.importorskip("torch")
    torch.zeros(1, device="cuda")
    probe, held = NvmlProbe(os.getpid), []
    before = use_during(probe).memory_mib
    after = use_during(probe, lambda: held.append(torch.ones(1 << 30, dtype=torch.uint8, device="cuda"))).memory_mib
    assert after - before == pytest.approx(1024, rel=0.25)
