"""gs:// and as://, against emulators on loopback. Each client is given its endpoint, and dummy keys or none."""

import base64
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from urllib.parse import quote

import pytest

from repotool.cloud import local_repository, refresh_copies
from repotool.errors import RepotoolError
from repotool.formats.reading import read_signature
from repotool.validate import load_repository
from tests.support.cli import free_port, program_or_skip
from tests.support.object_store import isolate
from tests.support.server import wait_until

pytestmark = pytest.mark.integration
KEY = base64.b64encode(b"dummy").decode()


@contextmanager
def running(command, port, folder):
    def is_listening():
        assert process.poll() is None
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(is_listening)
            yield
        finally:
            process.kill()


def check_store(base, put, repository):
    for path in repository.rglob("*"):
        if path.is_file():
            put(f"models/{path.relative_to(repository)}", path.read_bytes())
    for lazy in (True, False):
        for tail, count in (("", 3), ("/one", 1), ("/chain", 1)):
            with local_repository(f"{base}/models{tail}", lazy=lazy) as path:
                assert [model.errors for model in load_repository(path).models.values()] == [[]] * count
        with local_repository(f"{base}/models/one/1/model.onnx", lazy=lazy) as path:
            assert read_signature(path).inputs[0].name == "x"
    with local_repository(f"{base}/models") as path:
        same_size = (path / "ten/config.pbtxt").read_bytes().replace(b"8", b"4")
        put("models/ten/config.pbtxt", same_size)
        refresh_copies()
        assert (path / "ten/config.pbtxt").read_bytes() == same_size
    for url, cause in ((f"{base}/mod", "holds no objects"), (f"{base}x/models", "does not exist")):
        with pytest.raises(RepotoolError, match=cause), local_repository(url):
            pass


def test_google_cloud_storage(repository, tmp_path, monkeypatch):
    pytest.importorskip("gcsfs")
    port = free_port()
    isolate(monkeypatch, STORAGE_EMULATOR_HOST=f"http://127.0.0.1:{port}", NO_GCE_CHECK="true")

    def put(key, content):
        url = f"http://127.0.0.1:{port}/upload/storage/v1/b/bucket/o?uploadType=media&name={quote(key, safe='')}"
        urllib.request.urlopen(urllib.request.Request(url, content, {"Content-Type": "application/x-binary"})).close()

    flags = ["--host=127.0.0.1", f"--port={port}", "--default-bucket=bucket", "--in-memory", "--quiet"]
    with running([program_or_skip("gcp-storage-emulator"), "start", *flags], port, tmp_path):
        put("models/chain/1/", b" ")  # This emulator can't take an empty object.
        check_store("gs://bucket", put, repository)


def test_azure_blob_storage(repository, tmp_path, monkeypatch):
    pytest.importorskip("adlfs")
    from azure.storage.blob import BlobServiceClient

    port = free_port()
    connection = f"AccountName=account;AccountKey={KEY};BlobEndpoint=http://127.0.0.1:{port}/account"
    isolate(monkeypatch, AZURE_STORAGE_CONNECTION_STRING=connection, AZURITE_ACCOUNTS=f"account:{KEY}")
    flags = ["--blobHost=127.0.0.1", f"--blobPort={port}", "--disableTelemetry", "--inMemoryPersistence"]
    with running([program_or_skip("azurite-blob"), *flags, "--skipApiVersionCheck", "--silent"], port, tmp_path):
        container = BlobServiceClient.from_connection_string(connection).create_container("box")
        container.upload_blob("models/chain/1/", b"")
        check_store("as://account/box", lambda *blob: container.upload_blob(*blob, overwrite=True), repository)
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection.replace(KEY, "d3Jvbmc="))
        with pytest.raises(RepotoolError, match="were refused"), local_repository("as://account/box/models"):
            pass
        with pytest.raises(RepotoolError, match="account 'account'"), local_repository("as://other/box/models"):
            pass
