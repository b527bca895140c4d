"""Loads, swaps and unloads models. A replacement is complete and warm before it takes over, or it changes nothing."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from embedded_server.backends.interface import ModelSource
from embedded_server.control.catalog import Catalog
from embedded_server.control.deployment import Deployment, Surroundings
from embedded_server.control.folders import Stamp, Upload, find_folders, stamp_folder, stamp_version
from embedded_server.control.host import ServerHost
from embedded_server.errors import ServerError, Status, invalid
from embedded_server.options import ControlMode, Device, ServerOptions
from embedded_server.scheduling.cache import ResponseCache
from embedded_server.scheduling.model import ServedModel
from repotool.cloud import refresh_copies
from repotool.config import config_from_json, copy_config
from repotool.errors import RepotoolError
from repotool.gpus import visible_gpus
from repotool.repository import LoadOptions, Model, Severity, check_ensemble, load_model

_log = logging.getLogger(__name__)
_CONCURRENT_LOADS = 4
# How long a load or unload call waits for the old version's memory to be released. A long stream may outlast it.
_RETIREMENT_WAIT_SECONDS = 10


@dataclass(frozen=True)
class _Origin:
    folder: Path
    override: Any = None  # A `ModelConfig` that stands in for the file.
    upload: Upload | None = None


@dataclass
class _Entry:
    """A model that has been asked for, whether or not it could be loaded."""

    origin: _Origin
    stamp: Stamp
    model: Model
    versions: dict[int, tuple[Deployment, ServedModel]] = field(default_factory=dict)

    @property
    def members(self) -> set[str]:
        return {step.model_name for step in self.model.config.ensemble_scheduling.step}


class ModelManager:
    def __init__(self, options: ServerOptions) -> None:
        self.catalog = Catalog()
        self.host = ServerHost(self)
        self.gpus = [] if options.device is Device.CPU else visible_gpus()
        cache = ResponseCache(options.cache_bytes) if options.cache_bytes else None
        self._options = options
        self._load_options = LoadOptions(config_name=options.config_name, auto_complete=options.auto_complete)
        self._surroundings = Surroundings(options, len(self.gpus), self.host, self.catalog.find, cache)
        self._entries: dict[str, _Entry] = {}
        self._failures: dict[str, str] = {}
        self._asked_for: set[str] = set()  # By name, rather than as an ensemble's member.
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._retiring: set[asyncio.Task[None]] = set()

    @property
    def is_ready(self) -> bool:
        return not (self._options.strict_readiness and self.catalog.has_failures)

    def index(self, ready_only: bool) -> list[dict[str, str]]:
        return self.catalog.index(self._folders(), ready_only)

    async def load_at_startup(self) -> dict[str, str]:
        """The models that failed, each with its reason."""
        folders = find_folders(self._options.repositories)
        names = self._options.startup_models if self._options.control_mode is ControlMode.EXPLICIT else ("*",)
        self._asked_for.update(folders if "*" in names else names)
        await self._load_each(self._asked_for)
        return dict(self._failures)

    async def load(self, name: str, config_json: str | None, files: dict[str, bytes]) -> None:
        self._require_explicit_mode()
        if files and not config_json:
            raise invalid("a load request with files must also give the 'config' parameter")
        try:
            override = config_from_json(config_json) if config_json else None
        except RepotoolError as error:
            raise _unreadable(name, str(error)) from None
        upload = await asyncio.to_thread(Upload, name, files) if files else None
        if not upload:
            await asyncio.to_thread(_download_changes)
        try:
            await self._load(name, _Origin(upload.folder if upload else self._folder_of(name), override, upload))
        finally:
            self._asked_for |= {name} & self._entries.keys()
        await self._await_retirements()

    async def unload(self, name: str, *, dependents: bool) -> None:
        self._require_explicit_mode()
        await self._unload(name, dependents)
        await self._await_retirements()

    async def poll(self) -> None:
        """Follow the repository: load what is new, changed or still failing, and unload what has gone."""
        await asyncio.to_thread(_download_changes)
        folders = await asyncio.to_thread(self._folders)
        stamps = {name: await asyncio.to_thread(stamp_folder, folder) for name, folder in folders.items()}
        self._asked_for.update(folders)
        current = {name for name, entry in self._entries.items() if entry.stamp == stamps.get(name)}
        await self._load_each(folders.keys() - (current - self._failures.keys()))
        for name in [name for name, entry in self._entries.items() if not entry.origin.folder.exists()]:
            await self._unload(name, dependents=False)

    async def shut_down(self) -> None:
        """Answer the requests under way, then close every instance."""
        for model in self.catalog.served():
            model.scheduler.stop_waiting()
        while busy := [model for model in self.catalog.served() if model.is_busy]:
            await busy[0].drained()
        await asyncio.gather(*self._retiring)  # An old ensemble or BLS model may still need the others.
        for name in self._entries:
            self._swap(name, {})
        await asyncio.gather(*self._retiring)

    def _require_explicit_mode(self) -> None:
        if self._options.control_mode is not ControlMode.EXPLICIT:
            raise ServerError(
                Status.UNAVAILABLE,
                "explicit model load / unload is not allowed if polling is enabled, or in the control mode none. "
                "Start the server with --model-control-mode explicit.",
            )

    def _folders(self) -> dict[str, Path]:
        try:
            return find_folders(self._options.repositories)
        except (RepotoolError, OSError) as error:
            raise ServerError(Status.INTERNAL, f"failed to poll model repository: {error}") from None

    def _folder_of(self, name: str) -> Path:
        folders = self._folders()
        if name not in folders:
            raise _unreadable(name, "the repository has no folder of that name")
        return folders[name]

    async def _load_each(self, names: Iterable[str]) -> None:
        turns = asyncio.Semaphore(_CONCURRENT_LOADS)

        async def load(name: str) -> None:
            async with turns:
                try:
                    await self._load(name, _Origin(self._folder_of(name)))
                except ServerError as error:
                    self._note_failure(name, error)

        await asyncio.gather(*map(load, sorted(names)))

    async def _load(self, name: str, origin: _Origin, callers: tuple[str, ...] = ()) -> None:
        """Members first, and outside the lock, so that ensembles which name each other cannot deadlock."""
        try:
            stamp = await asyncio.to_thread(stamp_folder, origin.folder)
            wanted = _Entry(origin, stamp, await asyncio.to_thread(self._read, name, origin))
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
            await self._load(name, entry.origin if entry else _Origin(self._folder_of(name)), callers)

    def _read(self, name: str, origin: _Origin) -> Model:
        try:
            return load_model(origin.folder, self._load_options, origin.override)
        except (RepotoolError, OSError) as error:
            raise _unreadable(name, str(error)) from None

    async def _deploy(self, name: str, wanted: _Entry) -> bool:
        """Whether anything changed."""
        entry = self._entries.setdefault(name, wanted)
        model = wanted.model
        unchanged = (entry.stamp, entry.model.config) == (wanted.stamp, model.config) and not model.errors
        if entry.versions and unchanged and not wanted.members and name not in self._failures:
            entry.origin = wanted.origin
            return False
        if not entry.versions:
            entry = self._entries[name] = wanted
        if model.errors and (model.document.problems or not model.versions):
            raise _unreadable(name, _reasons(model.errors))
        prepared: dict[int, Deployment] = {}
        try:
            if errors := model.errors or self._ensemble_errors(wanted):
                raise RepotoolError(_reasons(errors))
            for version in model.versions:
                files = stamp_version(wanted.stamp, model.folder, version.number)
                source = ModelSource(version.config, model.folder, version.number)
                deployment = prepared[version.number] = Deployment(source, files, wanted.origin.upload)
                await deployment.prepare(self._deployed(entry, version.number), self._surroundings)
        except Exception as error:
            self.catalog.record_failure(name, [version.number for version in model.versions], str(error))
            await asyncio.gather(*[each.close(self._deployed(entry, number)) for number, each in prepared.items()])
            raise invalid(f"load failed for model '{name}': {error}") from None
        entry.origin, entry.stamp, entry.model = wanted.origin, wanted.stamp, model
        self._swap(name, prepared)
        return True

    @staticmethod
    def _deployed(entry: _Entry, version: int) -> Deployment | None:
        return entry.versions[version][0] if version in entry.versions else None

    def _ensemble_errors(self, entry: _Entry) -> list[Any]:
        if unavailable := sorted(name for name in entry.members if not self.catalog.is_ready(name)):
            return [f"it is an ensemble of '{name}', which is not loaded" for name in unavailable]
        members = {
            name: replace(self._entries[name].model, config=self.catalog.find(name).config, open_ended=False)
            for name in self._all_members(entry)
            if self.catalog.is_ready(name)
        }
        diagnostics = check_ensemble(entry.model, members) if members else []
        return [diagnostic for diagnostic in diagnostics if diagnostic.severity is Severity.ERROR]

    def _all_members(self, entry: _Entry) -> set[str]:
        names, known = entry.members, 0
        while known < len(names):
            known = len(names)
            names |= {inner for name in names & self._entries.keys() for inner in self._entries[name].members}
        return names

    def _is_decoupled(self, entry: _Entry, config: Any) -> bool:
        own: bool = config.model_transaction_policy.decoupled
        return own or any(self.catalog.find(member).decoupled for member in entry.members)

    def _swap(self, name: str, prepared: dict[int, Deployment]) -> None:
        """Never waits, so each request finds either the old versions or the new."""
        entry = self._entries[name]
        old, entry.versions = entry.versions, {}
        for number, deployment in prepared.items():
            config = deployment.source.config
            decoupled = self._is_decoupled(entry, config)
            if decoupled:
                config = copy_config(config)
                config.model_transaction_policy.decoupled = True
            if number in old and deployment.is_same_as(old[number][0]) and old[number][1].decoupled == decoupled:
                served = old.pop(number)[1]
                served.config = config
            else:
                served = deployment.start(config, self._surroundings)
                _log.info("Loaded '%s' version %d in %.2f s.", name, number, deployment.load_seconds)
            entry.versions[number] = deployment, served
        self.catalog.publish(name, [served for _, served in entry.versions.values()])
        for number, (deployment, served) in old.items():
            served.scheduler.close()
            task = asyncio.create_task(_retire(deployment, served, prepared.get(number)))
            self._retiring.add(task)
            task.add_done_callback(self._retiring.discard)

    async def _unload(self, name: str, dependents: bool) -> None:
        if name not in self._entries:
            return
        async with self._locks[name]:
            if name not in self._entries:
                return
            self._swap(name, {})
            members = self._entries.pop(name).members
            self._asked_for.discard(name)
            self._failures.pop(name, None)
        _log.info("Unloaded '%s'.", name)
        await self._recheck_ensembles_of(name, ())
        still_used = self._asked_for.union(*[entry.members for entry in self._entries.values()])
        for member in sorted(members - still_used) if dependents else []:
            await self._unload(member, dependents)

    async def _recheck_ensembles_of(self, member: str, callers: tuple[str, ...]) -> None:
        """An ensemble stops when a member goes, or no longer fits it, and starts again when that is mended."""
        for name in [name for name, entry in self._entries.items() if member in entry.members and name not in callers]:
            async with self._locks[name]:
                entry = self._entries.get(name)
                changed = entry is not None and await self._recheck(name, entry)
            if changed:
                await self._recheck_ensembles_of(name, (*callers, member))

    async def _recheck(self, name: str, entry: _Entry) -> bool:
        if not entry.versions:
            with suppress(ServerError):
                await self._deploy(name, entry)
                self._failures.pop(name, None)
            return bool(entry.versions)
        if errors := self._ensemble_errors(entry):
            self._note_failure(name, invalid(f"'{name}' has stopped: {_reasons(errors)}"))
            self._swap(name, {})
        else:
            self._swap(name, {number: deployment for number, (deployment, _) in entry.versions.items()})
        return True

    def _note_failure(self, name: str, error: ServerError) -> None:
        if self._failures.get(name) != str(error):  # Polling meets the same failure again and again.
            _log.error("%s", error)
        self._failures[name] = str(error)

    async def _await_retirements(self) -> None:
        if self._retiring:
            await asyncio.wait(self._retiring, timeout=_RETIREMENT_WAIT_SECONDS)


async def _retire(deployment: Deployment, served: ServedModel, successor: Deployment | None) -> None:
    await served.drained()
    await deployment.close(successor)


def _download_changes() -> None:
    try:
        refresh_copies()
    except RepotoolError as error:
        raise ServerError(Status.INTERNAL, f"failed to poll model repository: {error}") from None


def _unreadable(name: str, reason: str) -> ServerError:
    return ServerError(Status.INTERNAL, f"failed to load '{name}', failed to poll from model repository: {reason}")


def _reasons(errors: Iterable[object]) -> str:
    return "\n".join(map(str, errors))
