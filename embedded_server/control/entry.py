"""A model that has been asked for, whether or not it could be loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from embedded_server.control.catalog import Catalog
from embedded_server.control.deployment import Deployment
from embedded_server.control.folders import Stamp, Upload
from embedded_server.scheduling.model import ServedModel
from repotool.config import ModelConfig
from repotool.repository import Model, Severity
from repotool.validate import check_ensemble


@dataclass(frozen=True)
class ModelOrigin:
    folder: Path
    override: ModelConfig | None = None  # Stands in for the config file.
    upload: Upload | None = None


@dataclass
class ModelEntry:
    origin: ModelOrigin
    stamp: Stamp
    model: Model
    versions: dict[int, tuple[Deployment, ServedModel]] = field(default_factory=dict)

    @property
    def members(self) -> set[str]:
        return {step.model_name for step in self.model.config.ensemble_scheduling.step}

    def deployment(self, version: int) -> Deployment | None:
        return self.versions[version][0] if version in self.versions else None

    def wiring_errors(self, entries: Mapping[str, "ModelEntry"], catalog: Catalog) -> Sequence[object]:
        """Why an ensemble can't run on its members as they are served now, which may differ from their files."""
        names = self.members
        if unavailable := sorted(name for name in names if not catalog.is_ready(name)):
            return [f"it is an ensemble of '{name}', which is not loaded" for name in unavailable]
        while nested := {inner for name in names & entries.keys() for inner in entries[name].members} - names:
            names |= nested
        members = {
            name: replace(entries[name].model, config=catalog.find(name).config, open_ended=False)
            for name in names
            if catalog.is_ready(name)
        }
        diagnostics = check_ensemble(self.model, members) if members else []
        return [diagnostic for diagnostic in diagnostics if diagnostic.severity is Severity.ERROR]
