"""moto's S3 server on loopback, and an environment in which no client can look for any other store."""

import logging
import os
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import unquote

import boto3
from moto import settings
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

_CLOUD_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "TRITON_CLOUD_", "STORAGE_EMULATOR")


def isolate(monkeypatch, **variables):
    for name in list(os.environ):
        if name.startswith(_CLOUD_VARIABLES) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@dataclass
class LocalS3:
    address: str = ""
    requests: list = field(default_factory=list)  # Each one's method, path, query, signature, and bytes answered.
    forbidden: str | None = None  # A bucket policy in small: no path that ends so may be read.
    failures: list = field(default_factory=list)  # The next answers' statuses and error codes.

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    @cached_property
    def client(self):
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}
        return boto3.client("s3", endpoint_url=f"http://{self.address}", **keys)

    def upload(self, folder, bucket, prefix):
        client = self.client
        for path in folder.rglob("*"):
            key = f"{prefix}/{path.relative_to(folder)}".lstrip("/")
            if path.is_file():
                client.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())
            elif not any(path.iterdir()):
                client.put_object(Bucket=bucket, Key=f"{key}/")

    def bytes_read(self, ending):
        return sum(each["size"] for each in self.requests if each["method"] == "GET" and each["path"].endswith(ending))

    @contextmanager
    def checking_keys(self):
        """moto then looks each access key up, and knows none."""
        before, settings.INITIAL_NO_AUTH_ACTION_COUNT = settings.INITIAL_NO_AUTH_ACTION_COUNT, 0
        try:
            yield
        finally:
            settings.INITIAL_NO_AUTH_ACTION_COUNT = before


@contextmanager
def running_s3():
    store, moto = LocalS3(), create_backend_app("s3")

    def recording(environ, start_response):
        method, path = environ["REQUEST_METHOD"], unquote(environ["PATH_INFO"])
        if store.failures:
            status, code = store.failures.pop()
            start_response(f"{status} {code}", [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code><Message>Try again</Message></Error>".encode()]
        if store.forbidden and path.endswith(store.forbidden):
            start_response("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
        body = b"".join(moto(environ, start_response))
        asked = {"query": environ["QUERY_STRING"], "signature": environ.get("HTTP_AUTHORIZATION", "")}
        store.requests.append({"method": method, "path": path, "size": len(body), **asked})
        return [body]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, recording, threaded=True)
    store.address = f"127.0.0.1:{server.port}"
    thread = threading.Thread(target=server.serve_forever)
    thread.start()
    try:
        yield store
    finally:
        server.shutdown()
        thread.join()
