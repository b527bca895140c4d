import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from repotool.cloud import is_url, local_repository, refresh_copies, with_urls
from repotool.cloud.ranges import BLOCK, SparseFile, lazy_path
from repotool.cloud.urls import parse_url
from repotool.errors import RepotoolError
from repotool.formats.opening import data_file_faults
from repotool.formats.reading import read_signature
from repotool.validate import load_repository
from tests.support.model_files import write_dense, write_dense_with_external_data


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def refusal(url, **options):
    with pytest.raises(RepotoolError) as caught, local_repository(url, **options) as path:
        load_repository(path)
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "key", "host"),
    [
        ("s3://b/models/", "b/models", None),
        ("s3://b", "b", None),
        ("s3://minio:9000/b//models", "b/models", "http://minio:9000"),
        ("s3://https://s3.example:443/b/m", "b/m", "https://s3.example:443"),
        ("gs://b/a@b c", "b/a@b c", None),
        ("as://account/container/m", "container/m", "account"),
    ],
)
def test_each_form_that_triton_takes(text, key, host):
    assert (parse_url(text).key, parse_url(text).host) == (key, host)


@pytest.mark.parametrize(
    "text", ["s3://", "s3://host:9000", "as://account", "s3://b/../c", "https://b/m", "s3://key:hunter2@host:1/b"]
)
def test_other_urls_are_refused(text):
    with pytest.raises(RepotoolError) as caught:
        parse_url(text)
    assert "hunter2" not in str(caught.value)


def test_paths_are_not_urls():
    assert not any(map(is_url, ["models", "s3:/models", "C://models", "./s3://x"]))


@pytest.mark.parametrize("lazy", [False, True])
def test_a_copy_equals_what_was_uploaded_and_is_removed(url, repository, lazy):
    with local_repository(url, lazy=lazy) as path:
        assert tree(path) == tree(repository)
    assert not path.exists()


def test_tritons_private_form_needs_no_endpoint_in_the_environment(s3, url, repository, monkeypatch, closed_port):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed_port}")
    private = url.replace("s3://", f"s3://{s3.address}/")
    with local_repository(private) as path:
        assert tree(path) == tree(repository)
        assert with_urls(f"{path}/one") == f"{private}/one"


def test_a_whole_bucket_is_a_repository(s3, bucket, repository):
    s3.upload(repository, bucket, "")
    with local_repository(f"s3://{bucket}") as path:
        assert tree(path) == tree(repository)


def test_a_listing_of_several_pages_is_whole(s3, bucket, url, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    s3.client.put_object(Bucket=bucket, Key="team/models-old/zebra/config.pbtxt")
    with local_repository(url, lazy=True) as path:
        loaded = load_repository(path)
    assert sum("continuation-token" in each["query"] for each in s3.requests) >= 2
    assert list(loaded.models) == ["chain", "one", "ten"]
    assert not any(model.errors for model in loaded.models.values())


def test_a_missing_bucket_and_an_empty_prefix_are_told_apart(url):
    assert "The bucket s3://absent does not exist" in refusal("s3://absent/models")
    assert f"{url}z holds no objects" in refusal(f"{url}z")
    assert "holds no objects" in refusal(url.removesuffix("s"))


def test_refused_credentials(s3, url):
    with s3.checking_keys():
        message = refusal(url)
    assert all(part in message for part in (url, "were refused", "AWS_ACCESS_KEY_ID"))


@pytest.mark.parametrize("ending", ["config.pbtxt", "model.onnx"])
def test_an_object_that_may_not_be_read_is_no_fault_of_the_model(s3, url, ending):
    s3.forbidden = f"one/{ending}" if ending == "config.pbtxt" else f"one/1/{ending}"
    assert f"{url}/{s3.forbidden} can't be read: the credentials" in refusal(url, lazy=True)


def test_tritons_credential_file_gives_the_longest_match(s3, bucket, url, tmp_path, monkeypatch):
    keys = {name: {"key_id": key, "secret_key": "dummy"} for name, key in [("", "ANY"), (f"s3://{bucket}", "MINE")]}
    (tmp_path / "keys.json").write_text(json.dumps({"s3": keys}), encoding="utf-8-sig")
    monkeypatch.setenv("TRITON_CLOUD_CREDENTIAL_PATH", str(tmp_path / "keys.json"))
    with local_repository(url):
        assert {each["signature"].split("=")[1].split("/")[0] for each in s3.requests} == {"MINE"}
    (tmp_path / "keys.json").write_text('{"s3": []}')
    assert "keys.json does not lay out" in refusal(url)


def test_a_missing_extra_is_named(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert 'pip install ".[s3]"' in refusal("s3://bucket/models")


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("key", ["../../../../escaped", "one//escaped", "one/" + "x" * 300])
def test_no_key_leaves_the_scratch_folder(s3, bucket, url, tmp_path, monkeypatch, key, lazy):
    scratch = tmp_path / "deep/in/here"
    scratch.mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    s3.client.put_object(Bucket=bucket, Key=f"team/models/{key}", Body=b"x")
    assert "Rename or delete that object" in refusal(url, lazy=lazy)
    assert not [path for path in (tmp_path / "deep").rglob("*") if path.is_file()]


def test_odd_names_and_folder_markers(s3, bucket, url):
    s3.client.put_object(Bucket=bucket, Key="team/models/one/a [b]*?#% é+.txt", Body=b"odd")
    s3.client.put_object(Bucket=bucket, Key="team/models/one/1")
    with local_repository(url) as path:
        assert (path / "one/a [b]*?#% é+.txt").read_bytes() == b"odd"
        assert (path / "one/1/model.onnx").is_file()


def test_only_the_models_that_are_needed_are_downloaded(s3, bucket, url):
    s3.client.put_object(Bucket=bucket, Key="team/models/repotool.toml", Body=b"# settings")
    with local_repository(url, models=["one"]) as path:
        assert names(path) == ["one", "repotool.toml"]
    with local_repository(f"{url}/one") as path:
        assert names(path.parent) == ["one", "repotool.toml"]
    assert not s3.bytes_read("ten/1/model.onnx")
    with local_repository(f"{url}/chain") as path:
        assert not load_repository(path).choose(None).errors
    assert f"{url} has no model 'tem'" in refusal(url, models=["tem"])


@pytest.mark.parametrize("lazy", [False, True])
def test_a_model_file_brings_its_external_data(s3, bucket, tmp_path, lazy):
    write_dense_with_external_data(tmp_path / "export/model.onnx", location="weights.data")
    s3.upload(tmp_path / "export", bucket, "export")
    with local_repository(f"s3://{bucket}/export/model.onnx", lazy=lazy) as path:
        assert not data_file_faults(read_signature(path))
        assert tree(path.parent) == tree(tmp_path / "export")


def test_a_large_model_is_read_in_a_few_blocks_or_downloaded_in_parts(s3, bucket, tmp_path):
    local = tmp_path / "big/model.onnx"
    write_dense(local, widths=(2100, 2100))
    s3.upload(local.parent, bucket, "big")
    with local_repository(f"s3://{bucket}/big/model.onnx", lazy=True) as path:
        assert read_signature(path).inputs == read_signature(local).inputs
    assert 0 < s3.bytes_read("model.onnx") <= 4 * BLOCK
    with local_repository(f"s3://{bucket}/big/model.onnx") as path:
        assert path.read_bytes() == local.read_bytes()


def test_a_refresh_follows_the_store_and_touches_nothing_else(s3, bucket, url):
    client = s3.client
    with local_repository(url) as path:
        untouched = (path / "one/1/model.onnx").stat()
        client.put_object(Bucket=bucket, Key="team/models/one/config.pbtxt", Body=b"# new")
        client.put_object(Bucket=bucket, Key="team/models/one/2/model.onnx", Body=b"two")
        for key in ("ten/config.pbtxt", "ten/1/model.onnx"):
            client.delete_object(Bucket=bucket, Key=f"team/models/{key}")
        refresh_copies()
        assert names(path) == ["chain", "one"]
        assert [(path / name).read_bytes() for name in ("one/config.pbtxt", "one/2/model.onnx")] == [b"# new", b"two"]
        assert (path / "one/1/model.onnx").stat().st_ctime_ns == untouched.st_ctime_ns


def test_a_failed_refresh_leaves_the_copy_as_it_was(s3, bucket, url, repository):
    with local_repository(url) as path:
        for name in ("config.pbtxt", "2/model.onnx"):
            s3.client.put_object(Bucket=bucket, Key=f"team/models/one/{name}", Body=b"new")
        s3.forbidden = "2/model.onnx"
        with pytest.raises(RepotoolError):
            refresh_copies()
        assert tree(path) == tree(repository)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 11 * BLOCK), st.integers(-1, 3 * BLOCK)), max_size=12))
def test_any_reads_of_a_sparse_file_give_its_bytes(tmp_path_factory, reads):
    content = bytes(range(1, 252)) * (10 * BLOCK // 251)
    path = tmp_path_factory.mktemp("sparse") / "file"
    path.write_bytes(bytes(len(content)))
    source = SparseFile(path, len(content), lambda start, end: content[start:end])
    with (lazy_path(path.parent, lambda _: source) / "file").open("rb") as file:
        for start, size in reads:
            file.seek(start)
            assert file.read(size) == content[start : None if size < 0 else start + size]
