"""The Optuna study: it proposes configs, keeps each trial as it ends, and lets several workers share the work."""

import os
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
import psutil
from optuna.trial import FrozenTrial, TrialState
from pydantic import TypeAdapter
from sqlalchemy.engine import URL, make_url
from sqlalchemy.exc import SQLAlchemyError

from analyzer.result import Origin, Trial
from analyzer.search.profile import Profile
from analyzer.search.setting import Candidate, Setting
from analyzer.search.space import Space
from repotool.errors import RepotoolError
from repotool.extras import require

FORMAT_VERSION = 1
_CLAIM_LIFETIME_S = 300.0
_OPEN_ATTEMPTS = 3
_CANDIDATE = TypeAdapter(dict[str, Setting])
_TRIAL = TypeAdapter(Trial)
_PROFILES = TypeAdapter(list[Profile])


@dataclass(frozen=True)
class Proposal:
    handle: optuna.Trial
    candidate: dict[str, Setting]
    origin: Origin


class Study:
    """Joins the unfinished study of this `fingerprint`, or starts one."""

    def __init__(
        self, storage: optuna.storages.BaseStorage, fingerprint: str, spaces: Mapping[str, Space], seed: int
    ) -> None:
        self._spaces = spaces
        self._worker = [socket.gethostname(), os.getpid()]
        prefix = f"repotool-v{FORMAT_VERSION}-{fingerprint}-"
        run = max(1, sum(name.startswith(prefix) for name in optuna.get_all_study_names(storage)))
        sampler = optuna.samplers.TPESampler(n_startup_trials=4, seed=seed)
        while True:
            self._study = optuna.create_study(
                storage=storage, study_name=f"{prefix}{run}", direction="maximize", sampler=sampler, load_if_exists=True
            )
            if not self._study.user_attrs.get("finished"):
                break
            run += 1

    def profiles(self) -> list[Profile]:
        return _PROFILES.validate_python(self._study.user_attrs.get("profiles", []))

    def save_profiles(self, profiles: Sequence[Profile]) -> None:
        self._study.set_user_attr("profiles", _PROFILES.dump_python(list(profiles), mode="json"))

    def trials(self) -> list[Trial]:
        """Those that any worker has finished."""
        saved = (trial.user_attrs.get("trial") for trial in self._study.get_trials(deepcopy=False))
        return [_TRIAL.validate_python(trial) for trial in saved if trial]

    def enqueue(self, candidate: Candidate, origin: Origin) -> None:
        """Measure this before anything that Optuna proposes, unless it is already known."""
        if not self._is_taken(candidate, before=None):
            attributes = {"candidate": _dump(candidate), "origin": origin.value}
            self._study.enqueue_trial(self._parameters(candidate), user_attrs=attributes)

    def has_queue(self) -> bool:
        return bool(self._study.get_trials(deepcopy=False, states=[TrialState.WAITING]))

    def ask(self) -> Proposal | None:
        """None where the proposal is one that a worker has already taken."""
        handle = self._study.ask()
        queued = handle.user_attrs.get("candidate")
        candidate = _CANDIDATE.validate_python(queued) if queued else self._suggest(handle)
        if queued and self._parameters(candidate):
            self._suggest(handle)  # Records the values, so that the sampler learns from this trial.
        handle.set_user_attr("claim", {"worker": self._worker, "time": time.time(), "candidate": _dump(candidate)})
        proposal = Proposal(handle, candidate, Origin(handle.user_attrs.get("origin", Origin.OPTUNA)))
        if self._is_taken(candidate, before=handle.number):
            self.decline(proposal)
            return None
        return proposal

    def decline(self, proposal: Proposal) -> None:
        self._study.tell(proposal.handle, state=TrialState.PRUNED)

    def tell(self, proposal: Proposal, trial: Trial) -> None:
        proposal.handle.set_user_attr("trial", _TRIAL.dump_python(trial, mode="json"))
        self._study.tell(proposal.handle, trial.score)

    def finish(self) -> None:
        """The next run then measures afresh."""
        self._study.set_user_attr("finished", True)

    def _is_taken(self, candidate: Candidate, before: int | None) -> bool:
        wanted = _dump(candidate)
        return any(
            _holds(trial, wanted, count_queued=before is None)
            for trial in self._study.get_trials(deepcopy=False)
            if before is None or trial.number < before or "trial" in trial.user_attrs
        )

    def _choices(self) -> Iterator[tuple[str, str, list[str]]]:
        for name, space in self._spaces.items():
            described = [_describe(setting) for setting in space.settings()]
            for knob in described[0]:
                yield name, knob, list(dict.fromkeys(each[knob] for each in described))

    def _parameters(self, candidate: Candidate) -> dict[str, str]:
        """Empty for a candidate outside the space, as the user's own may be."""
        values = {
            f"{name}/{knob}": (_describe(candidate[name])[knob], choices) for name, knob, choices in self._choices()
        }
        inside = all(value in choices for value, choices in values.values())
        return {key: value for key, (value, _) in values.items()} if inside else {}

    def _suggest(self, handle: optuna.Trial) -> dict[str, Setting]:
        drawn: dict[str, dict[str, str]] = {name: {} for name in self._spaces}
        for name, knob, choices in self._choices():
            drawn[name][knob] = handle.suggest_categorical(f"{name}/{knob}", choices)
        return {name: _nearest(self._spaces[name], values) for name, values in drawn.items()}


def _describe(setting: Setting) -> dict[str, str]:
    """A setting as Optuna's parameters, the weightiest first."""
    return {
        "placement": f"{setting.instances}x{setting.threads or 'default'}",
        "max_batch": str(setting.max_batch_size) if setting.batching else "off",
        "delay_us": str(setting.delay_us),
        "preferred": ",".join(map(str, setting.preferred)) or "none",
    }


def _nearest(space: Space, values: Mapping[str, str]) -> Setting:
    """Not all values go together: a preferred size may exceed the maximum, for one."""
    return max(
        space.settings(), key=lambda setting: [value == values[knob] for knob, value in _describe(setting).items()]
    )


def _dump(candidate: Candidate) -> Any:
    return _CANDIDATE.dump_python(dict(candidate), mode="json")


def _holds(trial: FrozenTrial, candidate: Any, count_queued: bool) -> bool:
    if trial.state is TrialState.WAITING:
        return count_queued and trial.user_attrs.get("candidate") == candidate
    claim = trial.user_attrs.get("claim")
    if not claim or claim["candidate"] != candidate:
        return False
    if "trial" in trial.user_attrs:
        return True
    host, pid = claim["worker"]
    dead = (host == socket.gethostname() and not psutil.pid_exists(pid)) or time.time() > claim[
        "time"
    ] + _CLAIM_LIFETIME_S
    return trial.state is TrialState.RUNNING and not dead


def sqlite_url(path: Path) -> URL:
    return URL.create("sqlite", database=str(path))


@contextmanager
def open_storage(url: str | URL) -> Iterator[optuna.storages.BaseStorage]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    shown = "--storage"
    try:
        parsed = make_url(url)
        shown = parsed.database if parsed.drivername == "sqlite" and parsed.database else parsed.render_as_string()
        if parsed.drivername in ("postgres", "postgresql"):
            require("psycopg", "postgres", "A study on PostgreSQL")
            parsed = parsed.set(drivername="postgresql+psycopg")
        storage = _connect(parsed.render_as_string(hide_password=False))
        try:
            yield storage
        finally:
            storage.remove_session()
            storage.engine.dispose()
    except (SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        reason = str(getattr(error, "orig", None) or error.__cause__ or error).splitlines()[0]
        raise RepotoolError(
            f"The study's storage ({shown}) can't be used: {reason}",
            "Give --storage as postgresql://USER@HOST/DATABASE, or delete a damaged study file.",
        ) from error


def _connect(url: str) -> optuna.storages.RDBStorage:
    # Workers that start together on an empty database race to make its tables.
    for _ in range(_OPEN_ATTEMPTS - 1):
        try:
            return optuna.storages.RDBStorage(url)
        except (SQLAlchemyError, RuntimeError):
            time.sleep(0.5)
    return optuna.storages.RDBStorage(url)
