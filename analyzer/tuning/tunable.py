"""A model that is being tuned: the setting that its user gave it, and how another is written into its config."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from analyzer.candidate import Fields, Setting
from analyzer.fields import with_fields
from repotool.config import ModelConfig, copy_config, model_config_pb2
from repotool.errors import RepotoolError
from repotool.repository import Model


@dataclass(frozen=True)
class Tunable:
    """`served` is the user's config as the server completed it."""

    model: Model
    served: ModelConfig

    @property
    def on_gpu(self) -> bool:
        """Where it is placed, which for a script need not be where it computes."""
        return any(group.kind == group.KIND_GPU for group in self.served.instance_group)

    @property
    def chooses_device(self) -> bool:
        return self.model.spec.runs_script or any(
            group.kind == group.KIND_MODEL for group in self.served.instance_group
        )

    @property
    def can_batch(self) -> bool:
        return bool(self.served.max_batch_size) and not self.served.HasField("sequence_batching")

    @property
    def thread_parameter(self) -> str | None:
        return None if self.on_gpu else self.model.spec.thread_parameter

    @property
    def own(self) -> Setting:
        parameter = self.model.written.parameters.get(self.thread_parameter or "")
        threads = parameter.string_value if parameter else ""
        batching = self.can_batch and self.served.HasField("dynamic_batching")
        batches_sequences = self.served.HasField("sequence_batching") and self.served.max_batch_size > 1
        return Setting(
            instances=max([1, *(group.count for group in self._groups)]),
            threads=int(threads) or None if threads.isdecimal() else None,
            max_batch_size=self.served.max_batch_size,
            batching=batching or batches_sequences,
            delay_us=self.served.dynamic_batching.max_queue_delay_microseconds if batching else 0,
            preferred=tuple(self.model.written.dynamic_batching.preferred_batch_size) if batching else (),
        )

    @property
    def copies(self) -> int:
        """How many instances each one of a setting stands for: one in each group, and on each of its GPUs."""
        return max(1, sum(max(1, len(group.gpus)) for group in self._groups))

    @property
    def _groups(self) -> Sequence[model_config_pb2.ModelInstanceGroup]:
        """Under `--device cpu`, a served group's count includes the instances of all the GPUs that it named."""
        names_gpus = any(group.gpus for group in self.model.written.instance_group)
        return (self.model.written if names_gpus and not self.on_gpu else self.served).instance_group

    def setting(self, fields: Fields) -> Setting:
        """The user's own with these values. Those that a setting has no name for stay among its `fields`."""
        setting, others = self.own, []
        for path, text in fields:
            if path.startswith("dynamic_batching") and self.served.HasField("sequence_batching"):
                raise RepotoolError(
                    f"{self.model.name!r} keeps state, and {path} would take the place of its sequence batcher.",
                    "Sweep the fields of sequence_batching instead.",
                )
            if self.can_batch and path.startswith("dynamic_batching"):
                setting = replace(setting, batching=True)
            if self.can_batch and path == "max_batch_size":
                setting = replace(setting, max_batch_size=int(json.loads(text)))
            elif self.can_batch and path == "dynamic_batching.max_queue_delay_microseconds":
                setting = replace(setting, delay_us=int(json.loads(text)))
            elif self.can_batch and path == "dynamic_batching.preferred_batch_size":
                setting = replace(setting, preferred=tuple(map(int, json.loads(text))))
            elif path == f"parameters.{self.thread_parameter}" and text.isdecimal() and int(text):
                setting = replace(setting, threads=int(text))
            elif path == "instance_group":
                groups = with_fields(ModelConfig(), ((path, text),)).instance_group
                default = self.model.spec.default_cpu_instances
                counts = (each.count or (default if each.kind == each.KIND_CPU else 1) for each in groups)
                setting = replace(setting, instances=max(counts, default=1))
                others += [] if self._differ_only_in_count(groups) else [(path, text)]
            elif not (self.can_batch and path == "dynamic_batching"):
                others.append((path, text))
        return replace(setting, fields=tuple(others))

    def _differ_only_in_count(self, groups: Sequence[model_config_pb2.ModelInstanceGroup]) -> bool:
        if len(groups) != 1 or self.copies != 1:
            return False
        kinds = {groups[0].KIND_AUTO, *(each.kind for each in (*self._groups, *self.model.written.instance_group))}
        return groups[0].kind in kinds and {field.name for field, _ in groups[0].ListFields()} <= {"count", "kind"}

    def why_ignored(self, path: str, is_embedded: bool) -> str | None:
        """Why a field can have no effect here, where that is known."""
        spec, (block, _, rest) = self.model.spec, path.partition(".")
        if block == "parameters" and spec.is_checked and not spec.runs_script and rest not in spec.parameters:
            return f"the {spec.name} backend is not known to read it"
        if block != "optimization":
            return None
        if not self.on_gpu and (rest.startswith("cuda") or "gpu_execution_accelerator" in rest):
            return "the model is not on a GPU"
        if spec.runs_script and "pinned_memory" not in rest:
            return "only the model's own code could read it"
        if is_embedded and rest not in spec.embedded_optimizations:
            return "the embedded server does not apply it to this backend; use --target triton"
        return None

    def config(self, setting: Setting) -> ModelConfig:
        """The user's config, changed only where `setting` differs from their own."""
        return with_fields(self._config(replace(setting, fields=())), setting.fields)

    def _config(self, setting: Setting) -> ModelConfig:
        config, own = copy_config(self.model.written), self.own
        if setting == own:
            return config
        if setting.placement != own.placement:
            self._place(config, setting)
        if not self.can_batch:
            return config
        # Even where auto-complete would supply it, since preferred sizes are checked before that.
        config.max_batch_size = setting.max_batch_size
        if setting.batching:
            config.dynamic_batching.SetInParent()
            config.dynamic_batching.preferred_batch_size[:] = setting.preferred
            config.dynamic_batching.max_queue_delay_microseconds = setting.delay_us
        elif own.batching:
            config.ClearField("dynamic_batching")
            if self._completion_adds_batcher:
                config.dynamic_batching.preferred_batch_size.append(1)  # The nearest that such a model comes to off.
        return config

    @property
    def _completion_adds_batcher(self) -> bool:
        written = self.model.written
        incomplete = not (written.HasField("dynamic_batching") and written.input and written.output)
        return incomplete or self.model.spec.always_adds_batcher

    def _place(self, config: ModelConfig, setting: Setting) -> None:
        for group in config.instance_group or [config.instance_group.add()]:
            group.count = setting.instances
            if group.kind == group.KIND_AUTO:  # A count that was measured on one kind of device must not reach another.
                group.kind = group.KIND_GPU if self.on_gpu else group.KIND_CPU
        if self.thread_parameter and setting.threads:
            config.parameters[self.thread_parameter].string_value = str(setting.threads)
