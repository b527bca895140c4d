"""An fsspec client for each kind of store, with the credentials that Triton would use."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from repotool.cloud.urls import CloudUrl
from repotool.errors import RepotoolError
from repotool.extras import require

CREDENTIAL_FILE = "TRITON_CLOUD_CREDENTIAL_PATH"
CREDENTIAL_ADVICE = {
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, to a user who may list and get objects.",
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS to the key file of an account that may list and get objects.",
    "as": "Set AZURE_STORAGE_KEY, or sign in as an identity with the role Storage Blob Data Reader.",
}
_UNCACHED = {"use_listings_cache": False, "skip_instance_cache": True}


def connect(url: CloudUrl) -> Any:
    return {"s3": _amazon, "gs": _google, "as": _azure}[url.scheme](url)


def _amazon(url: CloudUrl) -> Any:
    s3fs = require("s3fs", "s3", "An s3:// repository")
    entry = _credential_entry(url, dict) or {}
    client = s3fs.S3FileSystem(
        endpoint_url=url.host,
        key=entry.get("key_id") or None,
        secret=entry.get("secret_key") or None,
        token=entry.get("session_token") or None,
        profile=entry.get("profile") or None,
        client_kwargs={"region_name": entry.get("region") or None},
        config_kwargs={"retries": {"mode": "standard"}},
        **_UNCACHED,
    )
    client.retries = 2  # For a body that breaks off, which botocore doesn't retry. The two counts multiply.
    return client


def _google(url: CloudUrl) -> Any:
    # Not the package's default class, which also asks Google's control plane about each bucket.
    gcsfs = require("gcsfs.core", "gcs", "A gs:// repository")
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs a traceback with each error that it raises.
    # As in Google's own clients, an emulator is sent no credentials.
    token = "anon" if os.environ.get("STORAGE_EMULATOR_HOST") else _credential_entry(url, str) or None
    return gcsfs.GCSFileSystem(token=token, **_UNCACHED)


def _azure(url: CloudUrl) -> Any:
    adlfs = require("adlfs", "azure", "An as:// repository")
    entry = _credential_entry(url, dict) or {}
    account, is_host, _ = str(url.host).partition(".")
    # A connection string overrides the URL's account, and would have another account's models pass for these.
    connected = re.search(r"AccountName=([^;]+)", os.environ.get("AZURE_STORAGE_CONNECTION_STRING", ""))
    if connected and connected[1] != account:
        cause = f"AZURE_STORAGE_CONNECTION_STRING is for the account '{connected[1]}', and {url} is not in it."
        raise RepotoolError(cause, "Unset it, or correct the URL.")
    return adlfs.AzureBlobFileSystem(
        account_name=account,
        account_host=url.host if is_host else None,
        account_key=entry.get("account_key") or os.environ.get("AZURE_STORAGE_KEY"),
        **_UNCACHED,
    )


def _credential_entry(url: CloudUrl, kind: type) -> Any:
    """From Triton's file of credentials, the entry whose name is the longest start of the URL."""
    if not (path := os.environ.get(CREDENTIAL_FILE)):
        return None
    help = "See 'Cloud Storage with Credential file' in Triton's documentation, or unset the variable."
    try:
        document = json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise RepotoolError(f"{CREDENTIAL_FILE} names {path}, which can't be read as JSON: {error}.", help) from error
    entries = document.get(url.scheme, {}) if isinstance(document, dict) else None
    if not isinstance(entries, dict) or not all(isinstance(entry, kind) for entry in entries.values()):
        raise RepotoolError(f'{path} does not lay out its "{url.scheme}" credentials as Triton does.', help)
    names = [name for name in entries if f"{url}/".startswith(name)]
    if not names:
        raise RepotoolError(f"{path} has no credentials for {url}.", f'Add an entry under "{url.scheme}".')
    return entries[max(names, key=len)]
