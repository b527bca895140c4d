"""Whether a repository's models fit on their GPUs together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from repotool.backends import vllm
from repotool.errors import RepotoolError
from repotool.repository.model import Model
from repotool.units import counted
from repotool.validate.rule import ERROR, NOTE, WARNING, Diagnostics, Rule, quoted

GPU_OVERSUBSCRIBED = Rule(
    "gpu-oversubscribed",
    WARNING,
    "The vLLM instances on one GPU ask for more than all of its memory between them, so the last fails to start.",
    "Lower each `gpu_memory_utilization`, or give each model its own GPUs with the parameter `GPU_DEVICE_IDS`.",
)
DOES_NOT_FIT = Rule(
    "does-not-fit",
    ERROR,
    "By `repotool estimate`, a model, or all those on one GPU together, need more memory than the GPU of `--gpu` has.",
    "Quantize, shorten the longest sequence, run fewer instances, or spread the models over more GPUs.",
)
SIZE_UNKNOWN = Rule(
    "size-unknown",
    NOTE,
    "A model's weights could not be read, so the check against `--gpu` leaves it out.",
    "Validate where its checkpoint or engine can be read.",
)


def check_gpu_memory(models: Sequence[Model], gpu: str | None) -> Diagnostics:
    """`gpu` names a card. Only then are checkpoints read, which may mean asking the Hugging Face Hub."""
    if gpu:
        yield from _check_fit(models, gpu)
    elif engines := [model for model in models if model.spec.engine is vllm.ENGINE and model.versions]:
        yield from _check_shares(engines)


def _check_shares(models: Iterable[Model]) -> Diagnostics:
    from repotool.llm.engine_file import read_engine_file
    from repotool.llm.sizing import vllm_serving
    from repotool.llm.tenancy import gpus_taken

    claims = defaultdict(list)
    for model in models:
        with suppress(RepotoolError):  # The loader has reported it.
            file = read_engine_file(model.versions[-1].folder / vllm.ENGINE_FILE)
            serving = vllm_serving(file)
            for gpu in gpus_taken(model, serving.gpus):
                claims[gpu].append((model, file, serving.memory_share or 0))
    for gpu, claimed in sorted(claims.items()):
        if (total := sum(share for _, _, share in claimed)) > 1.0001:
            model, file, _ = claimed[-1]
            names = quoted(dict.fromkeys(each.name for each, _, _ in claimed))
            message = f"The {len(claimed)} instances of {names} ask for {total:.0%} of GPU {gpu}."
            yield GPU_OVERSUBSCRIBED.at(model, file.place("gpu_memory_utilization"), message)
            return


def _check_fit(models: Iterable[Model], gpu: str) -> Diagnostics:
    from repotool.llm.cards import find_card
    from repotool.llm.estimate import Serving
    from repotool.llm.sizing import estimate_model
    from repotool.llm.tenancy import tenants_by_gpu
    from repotool.units import format_size

    card, sized = find_card(gpu), []
    for model in models:
        try:
            estimate = estimate_model(model, Serving())
            fit = estimate.fit(card) if estimate and estimate.has_cache else None
        except (RepotoolError, OSError) as error:
            yield SIZE_UNKNOWN.at(model, (), getattr(error, "cause", str(error)))
            continue
        if estimate and estimate.architecture.has_unknown_cache:
            yield SIZE_UNKNOWN.at(model, (), "Its KV cache can't be sized from its config.")
        if estimate and fit and fit.fits is False:
            message = (
                f"With one sequence of {estimate.length:,} tokens it needs about {format_size(estimate.least_bytes)} "
                f"on each GPU, and may use {format_size(fit.usable_bytes)} of {card.name}."
            )
            yield DOES_NOT_FIT.at(model, (), message)
        elif estimate:
            sized.append((model, estimate))
    for index, tenants in tenants_by_gpu(sized, card).items():
        if (total := sum(tenant.size_bytes for tenant in tenants)) > card.memory_bytes:
            names = quoted(dict.fromkeys(tenant.model.name for tenant in tenants))
            message = (
                f"{counted(len(tenants), 'instance')} of {names} would take about {format_size(total)} "
                f"of GPU {index}, and "
                f"{card.name} has {format_size(card.memory_bytes)}."
            )
            yield DOES_NOT_FIT.at(tenants[-1].model, (), message)
