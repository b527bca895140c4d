"""The model folder that an engine goes into, and the config that it gets there."""

import shutil
from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from repotool.authoring.batch_axis import Batching
from repotool.authoring.configs import build_config
from repotool.authoring.drafting import check_name
from repotool.authoring.layout import holds, install, link_contents
from repotool.authoring.versions import policy_note, version_numbers, written_config
from repotool.backends import backend_spec
from repotool.backends.tensorrt import PLAN, is_plan
from repotool.config import ModelConfig, model_config_pb2, parse_config, read_config_text, render_config, rewrite_config
from repotool.errors import RepotoolError
from repotool.formats.sidecar import Sidecar, SidecarError, read_sidecar, sidecar_path
from repotool.formats.signature import Signature
from repotool.repository.model import CONFIG_FILE
from repotool.validate import load_model

_Tensor = TypeVar("_Tensor", model_config_pb2.ModelInput, model_config_pb2.ModelOutput)


@dataclass(frozen=True)
class Destination:
    folder: Path
    config: ModelConfig | None  # The one that is there already.
    source_folder: Path | None  # The model folder of the source, if it has one with a config.
    source_config: ModelConfig | None

    @classmethod
    def find(cls, repository: Path, name: str, source: Path, source_name: str) -> "Destination":
        check_name(name)
        folder = repository / name
        for path in (folder, *folder.parents):
            if path.exists() and not path.is_dir():
                raise RepotoolError(f"{path} is not a folder.", "Give another --repo or --name.")
        config = _read_config(folder)
        is_engine = config is None or is_plan(config) or backend_spec(config.backend).kind_of(config) is PLAN
        holds_others = any(not path.name.startswith(PLAN.filename) for path in folder.glob("[0-9]*/model.*"))
        if not is_engine or (config is None and holds_others):
            raise RepotoolError(f"{folder} holds a model that is no TensorRT engine.", "Give another --name.")
        version_folder = source.absolute().parent
        home = version_folder.parent if version_folder.name.isdecimal() else repository / source_name
        source_config = _read_config(home) if home.absolute() != folder.absolute() else None
        return cls(folder, config, home if source_config is not None else None, source_config)

    @property
    def latest_version(self) -> int:
        return max(version_numbers(self.folder), default=0)

    def plan_path(self, version: int) -> Path:
        return self.folder / str(version) / ((self.config and self.config.default_model_filename) or PLAN.filename)

    def policy_note(self, version: int) -> str:
        return policy_note(self.config, self.folder, version) if self.config is not None else ""

    def latest_sidecar(self) -> Sidecar | None:
        """None too if the config has gone, since then there is work to do."""
        try:
            return read_sidecar(self.plan_path(self.latest_version)) if self.config is not None else None
        except SidecarError:
            return None

    def install(self, signature: Signature, batching: Batching, sidecar: Sidecar, version: int, scratch: Path) -> None:
        """Add `signature.path` as a version, unless Triton would then refuse the model."""
        plan = self.plan_path(version)
        config_text, labels = self._config_text(signature, batching)
        contents: dict[Path, Path | str] = {self.folder / CONFIG_FILE: config_text, **labels}
        contents |= {plan: signature.path, sidecar_path(plan): sidecar.to_json()}
        self._validate_copy(contents, scratch / "preview" / self.folder.name)
        if plan.parent.exists():
            raise RepotoolError(f"{plan.parent} appeared during the build.", "Run the command again.")
        install(contents, force=True)

    def _config_text(self, signature: Signature, batching: Batching) -> tuple[str, dict[Path, Path]]:
        """And the label files that must be copied."""
        wanted, comments = build_config(signature, self.folder.name, batching)
        if self.config is not None:
            text = read_config_text(self.folder / CONFIG_FILE)
            config = _with_tensors_of(parse_config(text), wanted)
            _name_profiles(config, len(signature.profiles))
            return rewrite_config(text, config), {}
        _name_profiles(wanted, len(signature.profiles))
        labels = {}
        named = (
            {output.name: output.label_filename for output in self.source_config.output} if self.source_config else {}
        )
        for output in wanted.output:
            filename = named.get(output.name, "")
            if self.source_folder and filename == Path(filename).name and (self.source_folder / filename).is_file():
                output.label_filename = filename
                labels[self.folder / filename] = self.source_folder / filename
        for target, source in labels.items():
            if target.exists() and not holds(target, source):
                raise RepotoolError(
                    f"{target} exists, and differs from {source}.", "Remove it, or give another --name."
                )
        return render_config(wanted, comments), labels

    def _validate_copy(self, contents: dict[Path, Path | str], copy: Path) -> None:
        """Validate the folder as it would be, in a copy made of links."""
        if self.folder.exists():
            shutil.copytree(self.folder, copy, copy_function=lambda old, new: Path(new).symlink_to(Path(old).resolve()))
        link_contents({copy / target.relative_to(self.folder): content for target, content in contents.items()})
        if errors := load_model(copy).errors:
            listed = "".join(f"\n  {error.message}" for error in errors)
            raise RepotoolError(
                f"With the new engine, Triton would refuse {self.folder}, so nothing was installed:{listed}",
                "Fix its config, or give another --name.",
            )


def _read_config(folder: Path) -> ModelConfig | None:
    return written_config(folder) if (folder / CONFIG_FILE).is_file() else None


def _name_profiles(config: ModelConfig, count: int) -> None:
    """Triton uses only the first profile, unless a group names more."""
    for group in config.instance_group or ([config.instance_group.add()] if count > 1 else []):
        if count > 1 or len(group.profile) > 1:
            group.profile[:] = map(str, range(count))


def _with_tensors_of(config: ModelConfig, wanted: ModelConfig) -> ModelConfig:
    """Change only what the engine decides, so that a rebuild keeps the user's tuning."""
    if config.max_batch_size != wanted.max_batch_size:
        config.max_batch_size = wanted.max_batch_size
        preferred = config.dynamic_batching.preferred_batch_size
        for size in [size for size in preferred if size > wanted.max_batch_size]:
            preferred.remove(size)
        if not wanted.max_batch_size:
            config.ClearField("dynamic_batching")
    _replace_tensors(config.input, wanted.input)
    _replace_tensors(config.output, wanted.output)
    return config


def _replace_tensors(tensors: MutableSequence[_Tensor], wanted: Sequence[_Tensor]) -> None:
    present = {tensor.name: tensor for tensor in tensors}
    for tensor in wanted:
        if (old := present.get(tensor.name)) is not None:
            old.ClearField("data_type")
            old.ClearField("dims")
            old.ClearField("reshape")
            tensor.MergeFrom(old)
    del tensors[:]
    tensors.extend(wanted)
