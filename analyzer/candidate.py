"""The values that a search chooses: for each model that Triton batches, or for a language model's engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from repotool.units import counted, format_duration

InstanceLayout = tuple[int, int | None]  # A model's placement: its instances, and the threads of each.
Fields = tuple[tuple[str, str], ...]  # Values by their dotted paths in a config. All but text and enums are JSON.


@dataclass(frozen=True)
class Setting:
    instances: int  # In each instance group, and on each of its GPUs.
    threads: int | None  # Of an instance; None leaves that to the backend.
    max_batch_size: int
    batching: bool
    delay_us: int = 0
    preferred: tuple[int, ...] = ()
    fields: Fields = ()  # Any others that the user sweeps.

    @property
    def placement(self) -> InstanceLayout:
        return self.instances, self.threads

    @property
    def backlog_batch(self) -> int:
        """The rows that the batcher gives an instance while requests are piling up. Zero with batching off."""
        if not self.batching:
            return 0
        return max(self.preferred) if self.preferred and not self.delay_us else self.max_batch_size

    def placed(self, placement: InstanceLayout) -> "Setting":
        return replace(self, instances=placement[0], threads=placement[1])

    def unbatched(self) -> "Setting":
        return replace(self, batching=False, delay_us=0, preferred=())

    def __str__(self) -> str:
        parts = [describe_placement(self.placement)]
        parts.append(f"max batch {self.max_batch_size}" if self.batching else "batching off")
        if self.preferred:
            parts.append(f"preferred {describe_preferred(self.preferred)}")
        if self.delay_us:
            parts.append(f"delay {describe_delay(self.delay_us)}")
        return ", ".join([*parts, describe_fields(self.fields)] if self.fields else parts)


def describe_models(settings: Mapping[str, Setting]) -> str:
    """Those that are set alike are named together."""
    groups = {each: [name for name in settings if settings[name] == each] for each in settings.values()}
    return "; ".join(f"{', '.join(names)}: {setting}" for setting, names in groups.items())


def describe_fields(fields: Fields) -> str:
    return ", ".join(f"{path}={text}" for path, text in fields)


def describe_placement(placement: InstanceLayout) -> str:
    instances, threads = placement
    return counted(instances, "instance") + (f" of {counted(threads, 'thread')}" if threads else "")


def describe_preferred(sizes: tuple[int, ...]) -> str:
    return "/".join(map(str, sizes)) or "none"


def describe_delay(microseconds: int) -> str:
    return format_duration(microseconds / 1e6) if microseconds else "0"


@dataclass(frozen=True)
class EngineLimits:
    """None leaves a limit to the engine."""

    max_sequences: int | None = None
    max_batched_tokens: int | None = None

    def __str__(self) -> str:
        named = {"sequences": self.max_sequences, "batched tokens": self.max_batched_tokens}
        parts = [f"{count} {noun}" for noun, count in named.items() if count]
        return f"at most {' and '.join(parts)}" if parts else "the engine's own limits"


@dataclass(frozen=True)
class Candidate:
    """One config to try: a setting for each model that is tuned, or else an engine's limits."""

    settings: dict[str, Setting] = field(default_factory=dict)
    limits: EngineLimits | None = None

    @property
    def placements(self) -> tuple[InstanceLayout, ...]:
        return tuple(setting.placement for setting in self.settings.values())

    def with_setting(self, model: str, setting: Setting) -> "Candidate":
        return Candidate({**self.settings, model: setting})

    def __hash__(self) -> int:
        return hash((frozenset(self.settings.items()), self.limits))

    def __str__(self) -> str:
        if self.limits or len(self.settings) == 1:
            return str(self.limits or next(iter(self.settings.values())))
        return describe_models(self.settings)
