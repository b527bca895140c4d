import pytest

from repotool.backends.releases import find_release
from tests.support.repositories import X, Y, findings, write_tree


@pytest.mark.parametrize(
    ("name", "runtime", "limits"),
    [
        ("23.05", None, (8, 15)),
        ("24.02", None, (9, 19)),
        ("24.11", "1.19", (10, 21)),
        ("26.09", "1.30", (13, 26)),
        ("39.01", None, (13, 26)),
    ],
)
def test_an_unknown_runtime_reads_at_least_what_earlier_ones_did(name, runtime, limits):
    release = find_release(name)
    assert (release.onnx_runtime, release.onnx_limits) == (runtime, limits)


@pytest.mark.parametrize(("release", "is_too_old"), [("26.02", True), ("26.03", False), (None, False)])
def test_compiled_packages_need_a_recent_release(release, is_too_old, tmp_path):
    write_tree(tmp_path, {"m/config.pbtxt": f'platform: "torch_aoti"\n{X}{Y}', "m/1/.keep": ""})
    codes = {each.code for each in findings(tmp_path, triton_release=release)}
    assert ("not-in-release" in codes) == is_too_old
