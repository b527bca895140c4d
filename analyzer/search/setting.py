"""The values that a search chooses for a model, and how they are written into its config."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from repotool.config import ModelConfig, copy_config, model_config_pb2
from repotool.repository import Model
from repotool.units import counted, format_duration

_KIND = model_config_pb2.ModelInstanceGroup
_THREAD_PARAMETERS = {
    "onnxruntime": "intra_op_thread_count",
    "pytorch": "INTRA_OP_THREAD_COUNT",
    "openvino": "INFERENCE_NUM_THREADS",
}


@dataclass(frozen=True)
class Setting:
    instances: int  # In each instance group, and on each of its GPUs.
    threads: int | None  # Of an instance; None leaves that to the backend.
    max_batch_size: int
    batching: bool
    delay_us: int = 0
    preferred: tuple[int, ...] = ()

    @property
    def placement(self) -> tuple[int, int | None]:
        return self.instances, self.threads

    def __str__(self) -> str:
        parts = [counted(self.instances, "instance")]
        if self.threads:
            parts[0] += f" of {counted(self.threads, 'thread')}"
        parts.append(f"max batch {self.max_batch_size}" if self.batching else "batching off")
        if self.preferred:
            parts.append(f"preferred {'/'.join(map(str, self.preferred))}")
        if self.delay_us:
            parts.append(f"delay {format_duration(self.delay_us / 1e6)}")
        return ", ".join(parts)


# A setting for each model that is tuned.
Candidate = Mapping[str, Setting]


def describe(candidate: Candidate) -> str:
    if len(candidate) == 1:
        return str(*candidate.values())
    return "; ".join(f"{name}: {setting}" for name, setting in candidate.items())


def unbatched(setting: Setting) -> Setting:
    return replace(setting, batching=False, delay_us=0, preferred=())


def placements_of(candidate: Candidate) -> dict[str, tuple[int, int | None]]:
    return {name: setting.placement for name, setting in candidate.items()}


@dataclass(frozen=True)
class Tunable:
    """`base` is the user's config, and `served` is the same as the server completed it."""

    model: Model
    base: ModelConfig
    served: ModelConfig

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def on_gpu(self) -> bool:
        return any(group.kind == _KIND.KIND_GPU for group in self.served.instance_group)

    @property
    def can_batch(self) -> bool:
        return bool(self.served.max_batch_size) and not self.served.HasField("sequence_batching")

    @property
    def thread_parameter(self) -> str | None:
        return None if self.on_gpu else _THREAD_PARAMETERS.get(self.model.backend)

    @property
    def own(self) -> Setting:
        parameter = self.base.parameters.get(self.thread_parameter or "")
        threads = parameter.string_value if parameter else ""
        batching = self.can_batch and self.served.HasField("dynamic_batching")
        batches_sequences = self.served.HasField("sequence_batching") and self.served.max_batch_size > 1
        return Setting(
            instances=max([1, *(group.count for group in self.served.instance_group)]),
            threads=int(threads) or None if threads.isdecimal() else None,
            max_batch_size=self.served.max_batch_size,
            batching=batching or batches_sequences,
            delay_us=self.served.dynamic_batching.max_queue_delay_microseconds if batching else 0,
            preferred=tuple(self.base.dynamic_batching.preferred_batch_size) if batching else (),
        )

    @property
    def unbatched(self) -> Setting:
        """The user's setting with batching off, where that is ours to turn off."""
        return unbatched(self.own) if self.can_batch else self.own

    def total_instances(self, setting: Setting) -> int:
        return setting.instances * max(1, sum(max(1, len(group.gpus)) for group in self.served.instance_group))

    def config(self, setting: Setting, base: ModelConfig | None = None) -> ModelConfig:
        """The user's config, or `base`, changed only where `setting` differs from their own."""
        config, own = copy_config(self.base if base is None else base), self.own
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
        incomplete = not (self.base.HasField("dynamic_batching") and self.base.input and self.base.output)
        return incomplete or self.model.backend == "tensorrt"

    def _place(self, config: ModelConfig, setting: Setting) -> None:
        for group in config.instance_group or [config.instance_group.add()]:
            group.count = setting.instances
            if group.kind == _KIND.KIND_AUTO:  # A count that was measured on one kind of device must not reach another.
                group.kind = _KIND.KIND_GPU if self.on_gpu else _KIND.KIND_CPU
        if self.thread_parameter and setting.threads:
            config.parameters[self.thread_parameter].string_value = str(setting.threads)
