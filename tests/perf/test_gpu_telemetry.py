import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import perf.gpu_telemetry
import repotool.gpus
from perf.endpoint import Endpoint
from perf.gpu_telemetry import MetricsProbe, NvmlProbe, gpu_use, sampling
from perf.measurement import GpuUse
from tests.support.nvml_stand_in import pynvml as stand_in


@pytest.fixture
def stand_in_card(monkeypatch):
    for module in (perf.gpu_telemetry, repotool.gpus):
        monkeypatch.setattr(module, "pynvml", stand_in)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(stand_in, "card", type(stand_in.card)(**vars(stand_in.card)))
    return stand_in.card


def use_during(probe, work=lambda: None):
    with sampling(probe) as samples:
        work()
    return gpu_use(samples)


def test_stand_in_memory_is_that_of_the_servers_processes(stand_in_card):
    use = use_during(NvmlProbe(os.getpid))
    assert (use.memory_mib % 100, use.memory_source) == (0, "the server's processes")
    assert (use.utilization, use.power_watts) == (0.4, 120)


def test_stand_in_that_hides_processes_gives_the_change_from_idle(stand_in_card):
    stand_in_card.shows_processes = stand_in_card.has_power = False
    probe = NvmlProbe(os.getpid)
    stand_in_card.used += 300 * stand_in.MIB
    assert use_during(probe) == GpuUse(300, "the device's change from idle", 0.4, None)


def test_stand_in_that_cuda_may_not_see_gives_null(stand_in_card, monkeypatch):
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
        server.shutdown()
    assert (use.memory_mib, use.utilization, use.power_watts) == (2048, pytest.approx(0.4), 151)


@pytest.mark.gpu
def test_a_real_card_shows_an_allocation():
    torch = pytest.importorskip("torch")
    torch.zeros(1, device="cuda")
    probe, held = NvmlProbe(os.getpid), []
    before = use_during(probe).memory_mib
    after = use_during(probe, lambda: held.append(torch.ones(1 << 30, dtype=torch.uint8, device="cuda"))).memory_mib
    assert after - before == pytest.approx(1024, rel=0.25)
