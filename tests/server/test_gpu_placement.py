"""Where instances go, and the GPU metrics. No card is needed: the metrics come from a stand-in for NVML."""

from pathlib import Path

import pytest

from embedded_server.control.placement import place_groups, placements
from repotool.config import parse_config
from repotool.errors import RepotoolError
from repotool.gpus import Device
from tests.support.served_models import write_adder
from tests.support.server import running_server


def places(groups, device, gpu_count):
    config = place_groups(parse_config(f'name: "m" backend: "onnxruntime" {groups}'), device, gpu_count)
    return [
        f"GPU{each.gpu}" if each.kind == "GPU" else each.kind for each, passive in placements(config) if not passive
    ]


@pytest.mark.parametrize(
    ("groups", "device", "gpu_count", "expected"),
    [
        ("", Device.AUTO, 0, ["CPU", "CPU"]),
        ("", Device.AUTO, 2, ["GPU0", "GPU1"]),
        ("instance_group [{ count: 2 gpus: 1 }, { kind: KIND_CPU count: 1 }]", Device.AUTO, 2, ["GPU1", "GPU1", "CPU"]),
        ("instance_group [{ kind: KIND_MODEL }, { kind: KIND_CPU passive: true }]", Device.AUTO, 1, ["MODEL"]),
        ("instance_group { kind: KIND_GPU gpus: [0, 1] }", Device.CPU, 0, ["CPU", "CPU"]),
    ],
)
def test_instance_groups_are_placed_as_triton_places_them(groups, device, gpu_count, expected):
    assert places(groups, device, gpu_count) == expected


@pytest.mark.parametrize("kind", ["KIND_GPU", "KIND_AUTO"])
def test_an_absent_gpu_is_named(kind):
    with pytest.raises(RepotoolError, match="names GPU 3"):
        places(f"instance_group {{ kind: {kind} gpus: 3 }}", Device.AUTO, 2)


def test_gpu_metrics_come_from_nvml_and_leave_out_what_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support" / "nvml_stand_in"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    write_adder(tmp_path, "add", 1)
    with running_server(tmp_path, "--allow-grpc=false") as server:
        names = ["nv_gpu_utilization", "nv_gpu_memory_used_bytes", "nv_gpu_power_usage"]
        assert [server.metric(name, gpu_uuid="GPU-stand-in") for name in names] == [0.4, 500 * 2**20, 120]
        assert b"nv_energy_consumption" not in server.call("/metrics", address=server.metrics)[1]
