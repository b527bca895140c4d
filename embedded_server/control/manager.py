"""Decides what is loaded: at start, on request and by polling, with ensembles following their members."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from embedded_server.control.catalog import Catalog
from embedded_server.control.deployment import ServerContext
from embedded_server.control.entry import ModelEntry, ModelOrigin
from embedded_server.control.folders import Upload, check_file_names, find_folders, stamp_folder
from embedded_server.control.host import ServerHost
from embedded_server.control.swapper import Swapper
from embedded_server.errors import ErrorStatus, ServerError, invalid
from embedded_server.options import ControlMode, ServerOptions
from embedded_server.scheduling.cache import ResponseCache
from repotool.cloud import refresh_copies
from repotool.config import config_from_json
from repotool.errors import RepotoolError
from repotool.gpus import Device, visible_gpus
from repotool.output.progress import Progress
from repotool.repository import LoadOptions, Model
from repotool.validate import fails_when_polled, load_model

_log = logging.getLogger(__name__)
_CONCURRENT_LOADS = 4
# How long a load or unload call waits for the old version's memory to be released. A long stream may outlast it.
_RETIREMENT_WAIT_SECONDS = 10


class ModelManager:
    def __init__(self, options: ServerOptions) -> None:
        self.catalog = Catalog()
        self.host = ServerHost(self)
        self.gpus = [] if options.device is Device.CPU else visible_gpus()
        cache = ResponseCache(options.cache_bytes) if options.cache_bytes else None
        self._options = options
        self._load_options = LoadOptions(config_name=options.config_name, auto_complete=options.auto_complete)
        self._swapper = Swapper(ServerContext(options, len(self.gpus), self.host, self.catalog, cache))
        self._entries: dict[str, ModelEntry] = {}
        self._failures: dict[str, str] = {}
        self._requested: set[str] = set()  # By name, rather than as an ensemble's member.
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @property
    def is_ready(self) -> bool:
        return not (self._options.strict_readiness and self.catalog.has_failures)

    def index(self, ready_only: bool) -> list[dict[str, str]]:
        return self.catalog.index(self._folders(), ready_only)

    async def load_at_startup(self, progress: Progress) -> dict[str, str]:
        """The models that failed, each with its reason."""
        folders = find_folders(self._options.repositories)
        names = self._options.startup_models if self._options.control_mode is ControlMode.EXPLICIT else ("*",)
        self._requested.update(folders if "*" in names else names)
        await self._load_each(self._requested, progress)
        return dict(self._failures)

    async def load(self, name: str, config_json: str | None, files: dict[str, bytes]) -> None:
        self.require_explicit_mode()
        if files and not config_json:
            raise invalid("a load request with files must also give the 'config' parameter")
        try:
            override = await asyncio.to_thread(config_from_json, config_json) if config_json else None
        except RepotoolError as error:
            raise _unreadable(name, str(error)) from None
        if override is not None:
            check_file_names(override)
        upload = await asyncio.to_thread(Upload, name, files) if files else None
        if not upload:
            await asyncio.to_thread(self._folders, download=True)
        try:
            await self._load(name, ModelOrigin(upload.folder if upload else self._folder_of(name), override, upload))
        finally:
            self._requested |= {name} & self._entries.keys()
        await self._swapper.retired(_RETIREMENT_WAIT_SECONDS)

    async def unload(self, name: str, *, dependents: bool) -> None:
        self.require_explicit_mode()
        await self._unload(name, dependents)
        await self._swapper.retired(_RETIREMENT_WAIT_SECONDS)

    async def poll(self) -> None:
        """Follow the repository: load what is new, changed or still failing, and unload what has gone."""
        folders = await asyncio.to_thread(self._folders, download=True)
        stamps = {name: await asyncio.to_thread(stamp_folder, folder) for name, folder in folders.items()}
        self._requested.update(folders)
        current = {name for name, entry in self._entries.items() if entry.stamp == stamps.get(name)}
        await self._load_each(folders.keys() - (current - self._failures.keys()), Progress())
        for name in [name for name, entry in self._entries.items() if not entry.origin.folder.exists()]:
            await self._unload(name, dependents=False)

    async def shut_down(self) -> None:
        """Answer the requests under way, then close every instance."""
        for model in self.catalog.served():
            model.scheduler.stop_waiting()
        while busy := [model for model in self.catalog.served() if model.is_busy]:
            await busy[0].drained()
        await self._swapper.retired()  # An old ensemble or BLS model may still need the others.
        for entry in self._entries.values():
            self._swapper.swap(entry, {})
        await self._swapper.retired()

    def require_explicit_mode(self) -> None:
        if self._options.control_mode is not ControlMode.EXPLICIT:
            raise ServerError(
                ErrorStatus.UNAVAILABLE,
                "explicit model load / unload is not allowed if polling is enabled, or in the control mode none. "
                "Start the server with --model-control-mode explicit.",
            )

    def _folders(self, *, download: bool = False) -> dict[str, Path]:
        try:
            if download:
                refresh_copies()
            return find_folders(self._options.repositories)
        except (RepotoolError, OSError) as error:
            raise ServerError(ErrorStatus.INTERNAL, f"failed to poll model repository: {error}") from None

    def _folder_of(self, name: str) -> Path:
        folders = self._folders()
        if name not in folders:
            raise _unreadable(name, "the repository has no folder of that name")
        return folders[name]

    async def _load_each(self, names: Iterable[str], progress: Progress) -> None:
        turns = asyncio.Semaphore(_CONCURRENT_LOADS)

        async def load(name: str) -> None:
            async with turns:
                try:
                    with progress.step(f"Loading {name}"):
                        await self._load(name, ModelOrigin(self._folder_of(name)))
                except ServerError as error:
                    self._note_failure(name, error)

        await asyncio.gather(*map(load, sorted(names)))

    async def _load(self, name: str, origin: ModelOrigin, callers: tuple[str, ...] = ()) -> None:
        """Members first, and outside the lock, so that ensembles which name each other cannot deadlock."""
        try:
            stamp = await asyncio.to_thread(stamp_folder, origin.folder)
            wanted = ModelEntry(origin, stamp, await asyncio.to_thread(self._read, name, origin))
            others = sorted(wanted.members - {name, *callers})
            await asyncio.gather(*[self._load_member(member, (*callers, name)) for member in others])
            async with self._locks[name]:
                changed = await self._deploy(name, wanted)
        except ServerError as error:
            self._note_failure(name, error)
            raise
        self._failures.pop(name, None)
        if changed:
            await self._recheck_ensembles_of(name, callers)

    async def _load_member(self, name: str, callers: tuple[str, ...]) -> None:
        with suppress(ServerError):  # The ensemble's own check says which member is missing.
            entry = self._entries.get(name)
            await self._load(name, entry.origin if entry else ModelOrigin(self._folder_of(name)), callers)

    def _read(self, name: str, origin: ModelOrigin) -> Model:
        try:
            return load_model(origin.folder, self._load_options, origin.override)
        except (RepotoolError, OSError) as error:
            raise _unreadable(name, str(error)) from None

    async def _deploy(self, name: str, wanted: ModelEntry) -> bool:
        """Whether anything changed."""
        entry = self._entries.setdefault(name, wanted)
        model = wanted.model
        unchanged = (entry.stamp, entry.model.config) == (wanted.stamp, model.config) and not model.errors
        if entry.versions and unchanged and not wanted.members and name not in self._failures:
            entry.origin = wanted.origin
            return False
        if not entry.versions:
            entry = self._entries[name] = wanted
        if fails_when_polled(model):
            raise _unreadable(name, _reasons(model.errors))
        try:
            if errors := model.errors or wanted.wiring_errors(self._entries, self.catalog):
                raise RepotoolError(_reasons(errors))
            prepared = await self._swapper.prepare(entry, wanted)
        except Exception as error:
            self.catalog.record_failure(name, [version.number for version in model.versions], str(error))
            raise invalid(f"load failed for model '{name}': {error}") from None
        entry.origin, entry.stamp, entry.model = wanted.origin, wanted.stamp, model
        self._swapper.swap(entry, prepared)
        return True

    async def _unload(self, name: str, dependents: bool) -> None:
        if name not in self._entries:
            return
        async with self._locks[name]:
            if name not in self._entries:
                return
            entry = self._entries.pop(name)
            self._swapper.swap(entry, {})
            self._requested.discard(name)
            self._failures.pop(name, None)
        _log.info("Unloaded '%s'.", name)
        await self._recheck_ensembles_of(name, ())
        still_used = self._requested.union(*[other.members for other in self._entries.values()])
        for member in sorted(entry.members - still_used) if dependents else []:
            await self._unload(member, dependents)

    async def _recheck_ensembles_of(self, member: str, callers: tuple[str, ...]) -> None:
        """An ensemble stops when a member goes, or no longer fits it, and starts again when that is fixed."""
        for name in [name for name, entry in self._entries.items() if member in entry.members and name not in callers]:
            async with self._locks[name]:
                entry = self._entries.get(name)
                changed = entry is not None and await self._recheck(name, entry)
            if changed:
                await self._recheck_ensembles_of(name, (*callers, member))

    async def _recheck(self, name: str, entry: ModelEntry) -> bool:
        if not entry.versions:
            with suppress(ServerError):
                await self._deploy(name, entry)
                self._failures.pop(name, None)
            return bool(entry.versions)
        if errors := entry.wiring_errors(self._entries, self.catalog):
            self._note_failure(name, invalid(f"'{name}' has stopped: {_reasons(errors)}"))
            self._swapper.swap(entry, {})
        else:
            self._swapper.swap(entry, {number: deployment for number, (deployment, _) in entry.versions.items()})
        return True

    def _note_failure(self, name: str, error: ServerError) -> None:
        if self._failures.get(name) != str(error):  # Polling meets the same failure again and again.
            _log.error("%s", error)
        self._failures[name] = str(error)


def _unreadable(name: str, reason: str) -> ServerError:
    return ServerError(ErrorStatus.INTERNAL, f"failed to load '{name}', failed to poll from model repository: {reason}")


def _reasons(errors: Iterable[object]) -> str:
    return "\n".join(map(str, errors))
