"""What a golden file holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from analyzer.golden.rules import OutputRule
from analyzer.golden.seeded import Seeded
from perf.clients.base import Parameters
from perf.workload import ModelInterface, Tensors
from repotool.tensors.wire import Array, encode_tensor

Labels = Mapping[str, Sequence[str]]  # For each output that has them, in the order of its classes.


@dataclass(frozen=True)
class CaseStep:
    """One request, with tensors as they travel: batch axis and all."""

    inputs: Tensors
    responses: Sequence[Tensors] | None = None  # One, but for a stream. None until it is recorded.
    parameters: Parameters = field(default_factory=dict)
    seeded: Mapping[str, Seeded] = field(default_factory=dict)  # The inputs that are stored as a seed.


@dataclass(frozen=True)
class Case:
    """One request, or the requests of one sequence."""

    name: str
    steps: Sequence[CaseStep]
    version: str = ""  # Empty for the newest.
    in_load: bool = True  # False for an extreme, which would skew a latency.


@dataclass(frozen=True)
class Goldens:
    cases: Sequence[Case]
    contract: ModelInterface | None = None  # None in a file that was written by hand.
    labels: Labels = field(default_factory=dict)
    rules: Mapping[str, OutputRule] = field(default_factory=dict)
    variant_rules: Mapping[str, OutputRule] = field(default_factory=dict)
    recorded_on: str = ""
    versions: Sequence[str] = ()  # Those that were served, oldest first.

    @property
    def for_load(self) -> list[Case]:
        newest = [case for case in self.cases if not case.version]
        return [case for case in newest if case.in_load] or newest


def expected_tensors(cases: Sequence[Case]) -> dict[str, list[Array]]:
    """Every recorded value of each output."""
    found: dict[str, list[Array]] = {}
    for response in (response for case in cases for step in case.steps for response in step.responses or ()):
        for name, array in response.items():
            found.setdefault(name, []).append(array)
    return found


def encoded_size(case: Case, *, with_seeded: bool = True) -> int:
    inputs = [
        array for step in case.steps for name, array in step.inputs.items() if with_seeded or name not in step.seeded
    ]
    outputs = [array for arrays in expected_tensors([case]).values() for array in arrays]
    return sum(len(encode_tensor(array)) for array in [*inputs, *outputs])
