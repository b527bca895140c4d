"""Where a server listens, and what a proxy in front of it needs."""

import re
import ssl
import string
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from urllib.parse import quote, urlsplit

from repotool.errors import RepotoolError

_HEADER = re.compile(r"([!#$%&'*+.^_`|~\w-]+):\s*([ -~]*)", re.ASCII)


class Protocol(StrEnum):
    HTTP = "http"
    GRPC = "grpc"


@dataclass(frozen=True)
class Tls:
    """Without `ca_file`, the system's authorities are trusted."""

    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None

    def context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            if self.cert_file:
                context.load_cert_chain(self.cert_file, self.key_file)
        except OSError as error:
            files = ", ".join(str(file) for file in (self.ca_file, self.cert_file, self.key_file) if file)
            raise RepotoolError(f"Could not read {files} for TLS: {error}.", "Give files in PEM form.") from error
        return context


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    protocol: Protocol = Protocol.HTTP
    path_prefix: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    tls: Tls | None = None
    query: str = ""  # With its question mark.

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authority(self) -> str:
        """The virtual host, which a Host header chooses."""
        return next((value for name, value in self.headers if name.lower() == "host"), self.address)

    @property
    def grpc_metadata(self) -> list[tuple[str, str]]:
        return [(name.lower(), value) for name, value in self.headers if name.lower() != "host"]


def parse_endpoint(url: str | None, protocol: Protocol | None, headers: Sequence[str], tls: Tls) -> Endpoint:
    """Read `HOST:PORT`, or a URL whose scheme (http, https, grpc, grpcs) may choose the protocol and TLS."""
    url = url or "localhost"
    try:
        parts = urlsplit(url if "://" in url else f"//{url}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = None
    if not host or parts.scheme not in ("", "http", "https", "grpc", "grpcs") or parts.username:
        raise RepotoolError(f"{url!r} is not a server's address.", "Write HOST:PORT, or https://HOST:PORT for TLS.")
    protocol = protocol or (Protocol.GRPC if parts.scheme.startswith("grpc") else Protocol.HTTP)
    secure = parts.scheme.endswith("s") or tls != Tls()
    if secure:
        tls.context()  # Refuse unreadable files now, whichever protocol reads them later.
    port = port or (443 if secure else 80 if parts.scheme == "http" else 8001 if protocol is Protocol.GRPC else 8000)
    if parts.query and protocol is Protocol.GRPC:
        raise RepotoolError("gRPC can't send the query string of the server's address.", "Use --header in its place.")
    query = parts.query and "?" + quote(parts.query, safe=string.punctuation)
    parsed_headers = tuple(map(_parse_header, headers))
    return Endpoint(host, port, protocol, parts.path.rstrip("/"), parsed_headers, tls if secure else None, query)


def _parse_header(text: str) -> tuple[str, str]:
    match = _HEADER.fullmatch(text)
    if not match:
        # The value is left out, since it is often a credential.
        raise RepotoolError("A --header is not understood.", "Write it as 'Name: value', in ASCII, on one line.")
    return match[1], match[2]
