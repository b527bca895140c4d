"""What quantizing came to. The terminal, `--format json` and the sidecar all show its one JSON form."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from repotool.precision import Precision
from repotool.quantize.accuracy import Accuracy, OutputAccuracy
from repotool.quantize.layers import Layer
from repotool.quantize.measures import Verdict
from repotool.quantize.options import QuantizeOptions, Thresholds
from repotool.quantize.samples import Samples, SampleSets, count_samples

FORMAT_VERSION = 1


def settings_json(options: QuantizeOptions, samples: Samples, sets: SampleSets) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "precision": options.precision,
        "base_precision": options.base,
        "method": options.method if options.precision in (Precision.FP8, Precision.INT8) else None,
        "synthetic_data": samples.is_synthetic,
        "samples": {name: count_samples(batches) for name, batches in vars(sets).items()},
    }


def layers_json(layers: Sequence[Layer], reasons: Mapping[Layer, str]) -> dict[str, Any]:
    """`reasons` holds why each layer that is left in float is."""
    left = [layer for layer in layers if layer in reasons]
    total = sum(layer.weight_count for layer in layers)
    return {
        "layers": len(layers),
        "quantized_weight_share": 1 - sum(layer.weight_count for layer in left) / total if total else None,
        "float_layers": [{"name": each.name, "weights": each.weight_count, "reason": reasons[each]} for each in left],
    }


def verdict_json(accuracy: Accuracy, thresholds: Thresholds, samples: Samples) -> dict[str, Any]:
    faults, task = accuracy.faults(thresholds), None if samples.is_synthetic else accuracy.task(thresholds)
    # The first release passed a file of tensors on the rest alone, and scripts rely on that. It took no raw data.
    if task and task.verdict is Verdict.FAILED and samples.is_preprocessed:
        faults.append(f"{task.output}'s {task.reason}")
    is_doubtful = not faults and task is not None and task.verdict is Verdict.INCONCLUSIVE
    return {
        "passed": not faults and not (is_doubtful and samples.is_preprocessed),
        "inconclusive": task.reason if task and is_doubtful else None,
        "task": task and asdict(task),
        "faults": faults,
        "thresholds": asdict(thresholds),
        "outputs": {output.name: _output_json(output) for output in accuracy.outputs},
    }


def _output_json(output: OutputAccuracy) -> dict[str, Any]:
    top1, decided = output.top1, output.decided_top1
    return {
        "cosine": output.cosine,
        "worst_cosine": output.worst_cosine,
        "largest_error": top1 and output.largest_error,
        "relative_error": top1 and output.relative_error,
        "top1_agreement": top1 and top1.share,
        "answers": top1 and top1.answers,
        "decided_top1_agreement": decided and decided.share,
        "decided_answers": decided and decided.answers,
        "non_finite_values": output.non_finite,
    }
