"""Which versions take requests now, and why the others don't. Used on the event loop only."""

from collections.abc import Iterable

from embedded_server.errors import ErrorStatus, ServerError, invalid
from embedded_server.scheduling.model import ServedModel

_UNLOADED = "unloaded"


class Catalog:
    def __init__(self) -> None:
        self._served: dict[str, dict[str, ServedModel]] = {}  # By name, then by version in ascending order.
        self._latest: dict[str, ServedModel] = {}
        self._unavailable: dict[str, dict[str, str]] = {}  # By name, then by version: the reason.

    def find(self, name: str, version: str = "") -> ServedModel:
        if not version and name in self._latest:
            return self._latest[name]
        if version and not (version.isascii() and version.isdigit()):
            raise invalid(f"failed to get model version from specified version string '{version}'")
        if model := self._served.get(name, {}).get(version.lstrip("0") or "0"):
            return model
        if version in self._unavailable.get(name, {}):
            message = f"Request for unknown model: '{name}' version {version} is not at ready state"
            raise ServerError(ErrorStatus.UNAVAILABLE, message)
        if version:
            fault = f"version {version} is not found"
        else:
            fault = "has no available versions" if name in self._unavailable else "is not found"
        raise ServerError(ErrorStatus.NOT_FOUND, f"Request for unknown model: '{name}' {fault}")

    def is_ready(self, name: str, version: str = "") -> bool:
        return version in self._served.get(name, {}) if version else name in self._latest

    def served(self, name: str = "") -> list[ServedModel]:
        """The versions of one model, or of all."""
        names = [name] if name else sorted(self._served)
        return [model for each in names for model in self._served.get(each, {}).values()]

    @property
    def has_failures(self) -> bool:
        return any(reason != _UNLOADED for versions in self._unavailable.values() for reason in versions.values())

    def publish(self, name: str, models: Iterable[ServedModel]) -> None:
        """Swap in a model's versions, all at once; none to unload it. Its earlier failures are forgotten."""
        served = {model.version: model for model in sorted(models, key=lambda model: int(model.version))}
        # Of the versions that are gone, only the last swap's stay listed, or the index would grow without end.
        gone = (
            self._served.pop(name, {}).keys() - served.keys() or self._unavailable.get(name, {}).keys() - served.keys()
        )
        self._latest.pop(name, None)
        self._unavailable.pop(name, None)
        if gone:
            self._unavailable[name] = dict.fromkeys(gone, _UNLOADED)
        if served:
            self._served[name] = served
            self._latest[name] = next(reversed(served.values()))

    def record_failure(self, name: str, versions: Iterable[int], reason: str) -> None:
        """A version whose earlier load still serves stays ready."""
        for version in map(str, versions):
            if not self.is_ready(name, version):
                self._unavailable.setdefault(name, {})[version] = reason

    def index(self, names_on_disk: Iterable[str], ready_only: bool) -> list[dict[str, str]]:
        entries = []
        for name in sorted({*names_on_disk, *self._served, *self._unavailable}):
            states = {version: {"state": "READY"} for version in self._served.get(name, {})}
            if not ready_only:
                unavailable = self._unavailable.get(name, {})
                states |= {version: {"state": "UNAVAILABLE", "reason": why} for version, why in unavailable.items()}
                entries += [] if states else [{"name": name}]
            entries += [{"name": name, "version": version, **states[version]} for version in sorted(states, key=int)]
        return entries
