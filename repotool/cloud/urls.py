"""The URLs that Triton takes for a repository."""

import re
from typing import NamedTuple

from repotool.errors import RepotoolError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_BASES = {
    "s3": re.compile(r"s3://(?:(?P<protocol>https?://)?(?P<host>[A-Za-z0-9.-]+:[0-9]+)/)?"),
    "gs": re.compile(r"gs://"),
    "as": re.compile(r"as://(?P<host>[A-Za-z0-9.-]+)/"),
}
_BUCKET = re.compile(r"[A-Za-z0-9$][A-Za-z0-9._-]*")
_FORMS = (
    "Write s3://BUCKET/PATH, s3://[https://]HOST:PORT/BUCKET/PATH, gs://BUCKET/PATH or as://ACCOUNT/CONTAINER/PATH."
)


class CloudUrl(NamedTuple):
    scheme: str
    base: str  # All that comes before the bucket.
    key: str  # The bucket, and the path in it.
    host: str | None  # A private S3's address with its protocol, or an Azure account.

    def __str__(self) -> str:
        return self.base + self.key

    @property
    def bucket(self) -> str:
        return self.key.partition("/")[0]


def is_url(argument: str) -> bool:
    return bool(_URL.match(argument))


def parse_url(text: str) -> CloudUrl:
    scheme = text.partition(":")[0]
    if scheme not in _BASES:
        raise RepotoolError(f"Triton reads no repository from a {scheme}:// URL, and neither does repotool.", _FORMS)
    if "@" in text.removeprefix(f"{scheme}://").split("//")[-1].partition("/")[0]:
        raise RepotoolError(f"The {scheme}:// URL holds credentials.", "Give them in the environment instead.")
    base = _BASES[scheme].match(text)
    parts = [part for part in text[base.end() :].split("/") if part] if base else []
    if not base or not parts or not _BUCKET.fullmatch(parts[0]):
        raise RepotoolError(f"{text} names no bucket.", _FORMS)
    if {".", ".."} & set(parts):
        raise RepotoolError(f"{text} holds '.' or '..', which mean nothing in a bucket.", "Write the path in full.")
    host = base.groupdict().get("host")
    if host and scheme == "s3":
        host = (base["protocol"] or "http://") + host  # Plain HTTP is Triton's default.
    return CloudUrl(scheme, base[0], "/".join(parts), host)
