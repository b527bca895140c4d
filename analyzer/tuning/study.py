"""The Optuna study: it keeps each run as it ends, lets workers share a sweep, and proposes what can't be simulated."""

import os
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import optuna
import psutil
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState
from pydantic import TypeAdapter
from sqlalchemy.engine import URL, make_url
from sqlalchemy.exc import SQLAlchemyError

from analyzer.candidate import Candidate
from analyzer.result import Trial
from repotool.errors import RepotoolError
from repotool.extras import require

FORMAT_VERSION = 1
_CLAIM_LIFETIME_S = 300.0
_OPEN_ATTEMPTS = 3
_CANDIDATE = TypeAdapter(Candidate)
_TRIAL = TypeAdapter(Trial)
_T = TypeVar("_T")


class Study:
    """Joins the unfinished study of this `fingerprint`, or starts one. A config may have several of Optuna's trials."""

    def __init__(self, storage: optuna.storages.BaseStorage, fingerprint: str) -> None:
        self._claimed: dict[Candidate, optuna.Trial] = {}
        prefix = f"repotool-v{FORMAT_VERSION}-{fingerprint}-"
        run = max(1, sum(name.startswith(prefix) for name in optuna.get_all_study_names(storage)))
        while True:
            self._study = optuna.create_study(
                storage=storage, study_name=f"{prefix}{run}", direction="maximize", load_if_exists=True
            )
            if not self._study.user_attrs.get("finished"):
                break
            run += 1

    def load(self, key: str, kind: type[_T]) -> _T | None:
        saved = self._study.user_attrs.get(key)
        return None if saved is None else TypeAdapter(kind).validate_python(saved)

    def save(self, key: str, kind: type[_T], value: _T) -> _T:
        """Returns what another worker has saved meanwhile, if one has, so that all go on from the same."""
        if key not in self._study.user_attrs:
            self._study.set_user_attr(key, TypeAdapter(kind).dump_python(value, mode="json"))
        return self.load(key, kind) or value

    def trials(self, known: set[int]) -> Iterator[Trial]:
        """Those that any worker has added. `known` holds the numbers to pass over, and gains the new ones."""
        for each in self._study.get_trials(deepcopy=False):
            if each.number not in known and (saved := each.user_attrs.get("trial")):
                known.add(each.number)
                yield _TRIAL.validate_python(saved)

    def add(self, trial: Trial) -> None:
        handle = self._claimed.pop(trial.candidate, None) or self._study.ask()
        handle.set_user_attr("trial", _TRIAL.dump_python(trial, mode="json"))
        self._study.tell(handle, trial.runs[-1].throughput_rps if trial.runs else 0.0)

    def claim(self, candidate: Candidate) -> bool:
        """False where another worker is measuring it now."""
        handle, wanted = self._study.ask(), _CANDIDATE.dump_python(candidate, mode="json")
        handle.set_user_attr(
            "claim", {"worker": [socket.gethostname(), os.getpid()], "time": time.time(), "candidate": wanted}
        )
        running = self._study.get_trials(deepcopy=False, states=[TrialState.RUNNING])
        if any(each.number < handle.number and _is_claimed(each, wanted) for each in running):
            self._study.tell(handle, state=TrialState.PRUNED)
            return False
        self._claimed[candidate] = handle
        return True

    def finish(self) -> None:
        """The next run then measures afresh."""
        self._study.set_user_attr("finished", True)


def _is_claimed(trial: FrozenTrial, candidate: Any) -> bool:
    claim = trial.user_attrs.get("claim")
    if not claim or claim["candidate"] != candidate or time.time() > claim["time"] + _CLAIM_LIFETIME_S:
        return False
    host, pid = claim["worker"]
    # In a container, a run that resumes may have the process id of the one that was killed.
    return bool(host != socket.gethostname() or (pid != os.getpid() and psutil.pid_exists(pid)))


def suggest(
    choices: Mapping[str, Sequence[str]], seen: Sequence[tuple[dict[str, str], float]], seed: int
) -> dict[str, str]:
    """A value for each name, from Optuna's TPE sampler. `seen` has earlier choices, with the rate that each gave."""
    space: dict[str, BaseDistribution] = {name: CategoricalDistribution(values) for name, values in choices.items()}
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(n_startup_trials=4, seed=seed))
    for values, rate in seen:
        if all(value in choices[name] for name, value in values.items()):
            study.add_trial(optuna.trial.create_trial(params=values, distributions=space, value=rate))
    return study.ask(space).params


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
