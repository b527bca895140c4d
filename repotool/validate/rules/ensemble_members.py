"""An ensemble against the completed configs of its members."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from repotool.config import FieldPath, ModelConfig
from repotool.config.schema import ConfigTensor, batch_axis, enum_name, model_config_pb2, model_dims
from repotool.repository.diagnostics import ChangeConfig, Diagnostic, Related
from repotool.repository.model import Model
from repotool.spelling import did_you_mean
from repotool.tensors.spec import VARIABLE, Shape, format_shape
from repotool.validate.rule import ERROR, WARNING, Diagnostics, Rule, follow, quoted, setting
from repotool.validate.rules.batching import CACHE_CONFLICT
from repotool.validate.rules.ensemble_graph import ConfiguredStep, StepMapping, check_flow, in_running_order, read_steps
from repotool.validate.rules.files import AUTO_COMPLETE_UNCHECKED
from repotool.validate.rules.signatures import fits, overlaps
from repotool.validate.rules.tensors import is_well_formed

UNKNOWN_MEMBER = Rule(
    "unknown-member",
    ERROR,
    "A step names a model that is not in the repository.",
    "Use the name of the member's folder.",
)
MEMBER_VERSION = Rule(
    "member-version",
    ERROR,
    "A step asks for a version that its model doesn't serve. An omitted `model_version` means 0, not the latest.",
    "Write `model_version: -1` for the latest.",
    fixable=True,
)
MEMBER_BATCH_SIZE = Rule(
    "member-batch-size",
    ERROR,
    "The ensemble allows a larger batch than a member does. A member with `max_batch_size: 0` is exempt.",
    "Lower the ensemble's `max_batch_size`, or raise the member's.",
)
SWAPPED_MAP = Rule(
    "swapped-map",
    ERROR,
    "An entry of `input_map` or `output_map` is the wrong way round. In both, `key` is the member's name for the "
    "tensor, and `value` the ensemble's.",
    "Swap the key and the value.",
    fixable=True,
)
MEMBER_TENSOR = Rule(
    "member-tensor",
    ERROR,
    "A step maps a tensor that its model doesn't have, or leaves out an input that the model requires.",
    "Use the names in the member's config as the keys, and map every input that is not optional.",
)
STEP_MISMATCH = Rule(
    "step-mismatch",
    ERROR,
    "The two ends of a tensor differ in type or shape. Shapes match, with -1 for any size, either without or with "
    "their batch axes.",
    "Make the two configs agree, or put a converting model between them.",
)
DECOUPLED_MIX = Rule(
    "decoupled-mix",
    ERROR,
    "A step, or the ensemble's outputs, mix tensors from before and after a decoupled model, or from two of them.",
    "Pass the other tensors through the decoupled model too.",
)
OPTIONAL_FEEDS_REQUIRED = Rule(
    "optional-feeds-required",
    WARNING,
    "An optional input of the ensemble feeds a required input of a member, so requests without it fail.",
    "Make both optional, or neither.",
)


@dataclass(frozen=True)
class _DescribedTensor:
    """A tensor as one config describes it."""

    model: Model
    path: FieldPath
    tensor: ConfigTensor
    dims: Shape

    @property
    def is_optional(self) -> bool:
        return isinstance(self.tensor, model_config_pb2.ModelInput) and self.tensor.optional

    @property
    def shape(self) -> Shape:
        return (*batch_axis(self.model.config), *self.dims)

    @property
    def shapes(self) -> list[Shape]:
        """With the batch axis, and also with the one that loading may yet add."""
        return [self.shape, (VARIABLE, *self.dims)] if self.model.may_gain("max_batch_size") else [self.shape]

    @property
    def is_guessed(self) -> bool:
        return self.model.open_ended and not getattr(self.model.written, str(self.path[0]))

    def __str__(self) -> str:
        return f"{self.path[0]} '{self.tensor.name}' of '{self.model.name}'"


def check_members(model: Model, members: Mapping[str, Model], choices: Sequence[str] = ()) -> Diagnostics:
    """`choices` are the names to suggest for a member that is missing."""
    steps = []
    ends: dict[str, _DescribedTensor] = {}  # For each tensor, the first end seen: Triton compares the others with that.
    for path, tensor in model.tensors():
        if is_well_formed(tensor):
            ends.setdefault(tensor.name, _DescribedTensor(model, path, tensor, model_dims(tensor)))
    for step in read_steps(model):
        member = members.get(step.model_name)
        if member is None and step.model_name:
            help = did_you_mean(step.model_name, (name for name in choices or members if name != model.name))
            message = f"There is no model '{step.model_name}' in {model.folder.parent}."
            yield UNKNOWN_MEMBER.at(model, (*step.path, "model_name"), message, help or None)
        elif member is not None and _is_understood(member):
            yield from _check_version(model, step, member)
            step, swaps = _unswapped(model, step, member)
            yield from swaps
            yield from _check_ports(model, step, member, ends)
        steps.append(step)
    yield from _check_batch_size(model, members)
    yield from check_flow(model, steps)
    yield from _check_decoupling(model, steps, members)


def _is_understood(member: Model) -> bool:
    """Otherwise the member has a fault of its own, which is the one to report."""
    document = member.document
    is_whole = document.tree is not None and not document.lost and bool(member.backend and member.versions)
    return is_whole and not (member.errors and not (member.config.input and member.config.output))


def _check_version(model: Model, step: ConfiguredStep, member: Model) -> Diagnostics:
    wanted, served = follow(model.config, step.path).model_version, [version.number for version in member.versions]
    where = (*step.path, "model_version")
    if wanted != -1 and wanted not in served:
        is_omitted = wanted == 0 and where not in model.document.spans
        asked = (
            "Without model_version, this step asks for version 0"
            if is_omitted
            else f"This step asks for version {wanted}"
        )
        message = f"{asked} of '{member.name}', which serves {', '.join(map(str, served))}."
        yield MEMBER_VERSION.at(model, where, message, fix=setting(where, -1) if is_omitted else None)


def _check_batch_size(model: Model, members: Mapping[str, Model]) -> Diagnostics:
    size = model.config.max_batch_size
    known = (members[name] for name in model.member_names if name in members and _is_understood(members[name]))
    smaller = [each for each in known if 0 < each.config.max_batch_size < size and not each.may_gain("max_batch_size")]
    if not smaller:
        return
    least = min(smaller, key=lambda each: each.config.max_batch_size)
    limit = least.config.max_batch_size
    message = f"The ensemble takes batches of {size}, and '{least.name}' of at most {limit}."
    help = f"Write max_batch_size: {limit} here, or max_batch_size: {size} for {quoted(each.name for each in smaller)}."
    related = tuple(Related(each.place(("max_batch_size",)), f"the limit of '{each.name}'") for each in smaller)
    yield MEMBER_BATCH_SIZE.at(model, ("max_batch_size",), message, help, related=related)


def _unswapped(model: Model, step: ConfiguredStep, member: Model) -> tuple[ConfiguredStep, list[Diagnostic]]:
    """The step as it was meant, so that a swap is one fault and not three."""
    found, sides = [], []
    for side, links in (("input", step.reads), ("output", step.writes)):
        ports = {tensor.name: index for index, tensor in enumerate(getattr(member.config, side))}
        taken = {link.port for link in links}
        sides.append(list(links))
        for index, link in enumerate(links):
            if (
                link.port not in ports
                and link.tensor in ports
                and link.tensor not in taken
                and not member.may_gain(side)
            ):
                taken.add(link.tensor)
                sides[-1][index] = StepMapping(link.path, link.tensor, link.port)
                message = f"The key and the value are swapped: '{link.tensor}' is the {side} of '{member.name}'."
                help = f'Write key: "{link.tensor}" value: "{link.port}".'
                related = (Related(member.place((side, ports[link.tensor], "name")), f"the {side} of '{member.name}'"),)
                found.append(
                    SWAPPED_MAP.at(model, (*link.path, "key"), message, help, fix=_swap(link), related=related)
                )
    return replace(step, reads=sides[0], writes=sides[1]), found


def _swap(link: StepMapping) -> ChangeConfig:
    def change(config: ModelConfig) -> None:
        entries = follow(config, link.path[:-1])
        del entries[link.port]
        entries[link.tensor] = link.port

    return ChangeConfig(change)


def _check_ports(model: Model, step: ConfiguredStep, member: Model, ends: dict[str, _DescribedTensor]) -> Diagnostics:
    for side, links in (("input", step.reads), ("output", step.writes)):
        ports = defaultdict(list)
        for index, tensor in enumerate(getattr(member.config, side)):
            ports[tensor.name].append(_DescribedTensor(member, (side, index), tensor, tuple(tensor.dims)))
        if "" not in ports:  # An unnamed tensor is the member's fault.
            yield from _check_keys(model, step, member, side, links)
        for link in links:
            matches = ports[link.port]
            if side == "output" and len(matches) > 1:
                message = f"'{member.name}' has two {side}s named '{link.port}'."
                yield MEMBER_TENSOR.at(model, (*link.path, "key"), message, "Remove one of them.")
                continue
            for end in (each for each in matches if is_well_formed(each.tensor)):
                yield from _compare_ends(model, link, ends.setdefault(link.tensor, end), end)


def _check_keys(
    model: Model, step: ConfiguredStep, member: Model, side: str, links: Sequence[StepMapping]
) -> Diagnostics:
    unmapped = {tensor.name: tensor for tensor in getattr(member.config, side)}
    unknown = [link for link in links if unmapped.pop(link.port, None) is None]
    required = [name for name, tensor in unmapped.items() if side == "input" and not tensor.optional]
    if not unknown and not required:
        return
    related = (Related(member.place((side,)), f"the {side}s of '{member.name}'"),)
    for link in unknown:
        if member.may_gain(side):
            message = f"Whether '{member.name}' has the {side} '{link.port}' shows only when it loads."
            yield AUTO_COMPLETE_UNCHECKED.at(model, (*link.path, "key"), message)
        else:
            help = did_you_mean(link.port, unmapped) or "Remove the entry."
            message = f"'{member.name}' has no {side} '{link.port}'."
            yield MEMBER_TENSOR.at(model, (*link.path, "key"), message, help, related=related)
    # A misspelled key leaves an input unfed, and is the one fault.
    if links and len(required) > (0 if member.may_gain(side) else len(unknown)):
        message = f"Nothing feeds {quoted(required)}, which '{member.name}' requires."
        yield MEMBER_TENSOR.at(model, (*step.path, "input_map"), message, "Add an input_map for each.", related=related)


def _compare_ends(model: Model, link: StepMapping, first: _DescribedTensor, second: _DescribedTensor) -> Diagnostics:
    differences = {}
    if first.tensor.data_type != second.tensor.data_type:
        differences["data_type"] = [enum_name(end.tensor, "data_type") for end in (first, second)]
    candidates = [(first.dims, second.dims), *product(first.shapes, second.shapes)]
    if not (first.is_guessed or second.is_guessed or any(fits(*pair, overlaps) for pair in candidates)):
        differences["dims"] = [format_shape(end.shape) for end in (first, second)]
    for field, (one, other) in differences.items():
        related = tuple(Related(end.model.place((*end.path, field)), f"the {end}") for end in (first, second))
        message = f"'{link.tensor}' is {one} as the {first}, and {other} as the {second}."
        yield STEP_MISMATCH.at(model, (*link.path, "value"), message, related=related)
    is_fed_by_client = first.model is model and first.path[0] == second.path[0] == "input"
    if is_fed_by_client and first.is_optional and not second.is_optional:
        yield OPTIONAL_FEEDS_REQUIRED.at(
            model, (*link.path, "value"), f"'{link.tensor}' is optional, but the {second} is not."
        )


def is_decoupled(model: Model, members: Mapping[str, Model]) -> bool:
    """Triton sets this for an ensemble, whatever its config says."""
    return any(
        members[name].config.model_transaction_policy.decoupled for name in model.member_names if name in members
    )


def _check_decoupling(model: Model, steps: Sequence[ConfiguredStep], members: Mapping[str, Model]) -> Diagnostics:
    if not is_decoupled(model, members):
        return
    if model.config.response_cache.enable and not model.written.model_transaction_policy.decoupled:
        message = "A decoupled member makes the ensemble decoupled, so its responses can't be cached."
        yield CACHE_CONFLICT.at(model, ("response_cache", "enable"), message)
    # For each tensor, the last decoupled step before it.
    origins: dict[str, FieldPath] = {tensor.name: () for tensor in model.config.input}
    for step in in_running_order(model, steps):
        mixed = {origins[link.tensor] for link in step.reads}
        if len(mixed) > 1:
            message = f"The inputs of '{step.model_name}' don't all come from the same decoupled model."
            yield DECOUPLED_MIX.at(model, (*step.path, "model_name"), message)
            return
        member = members.get(step.model_name)
        origin = step.path if member and member.config.model_transaction_policy.decoupled else mixed.pop()
        origins |= {link.tensor: origin for link in step.writes if link.tensor not in origins}
    if len({origins[tensor.name] for tensor in model.config.output if tensor.name in origins}) > 1:
        yield DECOUPLED_MIX.at(model, ("output",), "The outputs don't all come from the same decoupled model.")
