"""Listing and reading objects, with every store's failures put in the same words."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from repotool.cloud.clients import CREDENTIAL_ADVICE, connect
from repotool.cloud.urls import CloudUrl
from repotool.errors import RepotoolError

# By name, so that the other stores' packages need not be installed.
_CREDENTIAL_ERRORS = frozenset(
    {"PermissionError", "NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "TokenRetrievalError"}
    | {"GoogleAuthError", "ClientAuthenticationError"}
)


class StoreError(RepotoolError):
    """The store could not be read, which says nothing about the models in it."""


class ObjectInfo(NamedTuple):
    size: int
    revision: str  # Differs once the object has been written again.


# By key, bucket included. A key that ends in a slash marks a folder, such as an ensemble's empty version.
Objects = Mapping[str, ObjectInfo]


class Store:
    def __init__(self, url: CloudUrl) -> None:
        self.url = url
        with self._explaining(url.key):
            self._client = connect(url)

    def list(self, key: str) -> Objects:
        """Every object below `key`, or the one that it names."""
        with self._explaining(key):
            try:
                found = self._client.find(key, withdirs=True, detail=True)
            except FileNotFoundError:
                return {}
            # For a single object, adlfs gives only its name.
            details = found.values() if isinstance(found, dict) else map(self._client.info, found)
            objects = dict(map(_entry, details))
        return {name: entry for name, entry in objects.items() if name == key or name.startswith(f"{key}/")}

    def has_bucket(self) -> bool:
        with self._explaining(self.url.bucket), suppress(FileNotFoundError):
            self._client.ls(self.url.bucket)
            return True
        return False

    def read(self, key: str, start: int, end: int) -> bytes:
        with self._explaining(key):
            content: bytes = self._client.cat_file(key, start=start, end=end)
        if len(content) != end - start:
            raise self.changing(key)
        return content

    def changing(self, key: str) -> StoreError:
        return StoreError(f"{self.url.base}{key} changed while it was being read.", "Let the upload finish first.")

    @contextmanager
    def _explaining(self, key: str) -> Iterator[None]:
        try:
            yield
        except RepotoolError:
            raise
        except Exception as error:  # The three clients have no base class of errors in common.
            where, reason = self.url.base + key, (str(error).strip() or type(error).__name__).splitlines()[0]
            if _is_refusal(error):
                advice = CREDENTIAL_ADVICE[self.url.scheme]
                cause = f"{where} can't be read: the credentials are missing or were refused ({reason})."
                raise StoreError(cause, advice) from error
            raise StoreError(f"{where} can't be read: {reason}", "Check the address and the network.") from error


def _entry(details: Mapping[str, Any]) -> tuple[str, ObjectInfo]:
    name = details["name"]
    # adlfs drops the slash from a folder's marker. Only an empty version folder needs one.
    is_marker = "etag" in details and not details["size"] and name.rpartition("/")[2].isdecimal()
    if details["type"] == "directory" or name.endswith("/") or is_marker:
        return name.removesuffix("/") + "/", ObjectInfo(0, "")
    revision = next((details[field] for field in ("ETag", "generation", "etag") if details.get(field)), "")
    return name, ObjectInfo(int(details["size"]), str(revision))


def _is_refusal(error: Exception) -> bool:
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return status in (401, 403) or bool(kinds & _CREDENTIAL_ERRORS) or str(error).startswith("Forbidden")
