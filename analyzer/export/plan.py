"""A deployment, decided once. Each output only spells it in its own language."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from perf.slo import Objective
from repotool.cloud.urls import CloudUrl

HTTP_PORT, GRPC_PORT, METRICS_PORT = 8000, 8001, 8002
MOUNT = "/models"
DRAIN_SECONDS = 30  # Triton's default --exit-timeout-secs.
SHARED_MEMORY_MIB = 1024  # Python models pass tensors through /dev/shm, and a container's 64 MiB soon runs out.


@dataclass(frozen=True)
class Volume:
    """A folder in a PersistentVolumeClaim."""

    claim: str
    path: str = ""

    def __str__(self) -> str:
        return f"pvc://{self.claim}/{self.path}"


@dataclass(frozen=True)
class Size:
    """What one replica asks for, and how many there are."""

    gpus: int
    cores: float
    memory_mib: int
    replicas: int
    max_replicas: int
    queue_target_us: int  # The mean wait in a model's queue above which a replica is added.
    load_seconds: int  # That a replica is allowed for starting.
    capacity_rps: float | None = None  # Of a replica, within the SLO. None where that was not measured.
    gpu_memory_mib: float | None = None


@dataclass(frozen=True)
class DeploymentPlan:
    name: str
    namespace: str | None
    image: str
    source: str | CloudUrl  # Where Docker finds the repository: an absolute path, or a URL.
    storage: Volume | CloudUrl  # Where a cluster does.
    only: Sequence[str]  # The models to serve, where those are not all that the repository holds.
    flags: Sequence[str]
    size: Size
    objectives: Sequence[Objective]
    measured_models: Sequence[str]  # Those whose traffic `capacity_rps` counts.
    queues: Mapping[str, bool]  # For each model, whether Triton's queue time says how long its requests wait.
    counts_failures: bool
    requirements: Sequence[str]  # For pip, that the image lacks.
    outside_paths: Sequence[str]  # Absolute paths that the models read.
    uses_shared_memory: bool
    has_sequences: bool
    notes: Sequence[str] = ()

    @property
    def has_queue(self) -> bool:
        return any(self.queues.values())

    @property
    def autoscales(self) -> bool:
        return self.has_queue and self.size.max_replicas > self.size.replicas

    def mounts(self) -> list[tuple[str, str]]:
        """Each folder to mount: its path within the repository, and in the container."""
        return [(name, f"{MOUNT}/{name}") for name in self.only] or [("", MOUNT)]

    def command(self, repository: str | CloudUrl | None = None) -> list[str]:
        """Triton's command line, for the mounts or else for a whole repository that lies at `repository`."""
        chosen = [f"--load-model={name}" for name in self.only] if repository else []
        mode = ["--model-control-mode=explicit"] if chosen else []
        return ["tritonserver", f"--model-repository={repository or MOUNT}", *mode, *chosen, *self.flags]
