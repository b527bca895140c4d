import pytest

from repotool.repository import LoadOptions
from repotool.validate import load_repository
from tests.support.language_models import write_vllm_model


@pytest.mark.parametrize(
    ("arguments", "release", "codes"),
    [
        ({"mamba_cache_mode": "none"}, "26.07", []),
        ({"mamba_cache_mode": "none"}, "25.01", ["unknown-engine-argument"]),
        ({"disable_log_requests": True}, "25.01", []),
        ({"disable_log_requests": True}, "26.07", ["unknown-engine-argument"]),
        ({"disable_log_requests": True}, None, ["doubtful-engine-argument"]),
        ({"kv_cache_dtype": "int4_per_token_head"}, "26.07", ["invalid-engine-argument"]),
        ({"kv_cache_dtype": "int4_per_token_head"}, "26.08", []),
    ],
)
def test_arguments_are_judged_by_the_releases_own_vllm(tmp_path, arguments, release, codes):
    write_vllm_model(tmp_path, model="org/name", **arguments)
    [model] = load_repository(tmp_path, LoadOptions(triton_release=release)).models.values()
    assert [each.code for each in model.diagnostics] == codes
