"""What quantizing came to. The terminal, `--format json` and the sidecar all show its one JSON form."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from repotool.precision import Precision
from repotool.quantize.accuracy import Accuracy, OutputAccuracy
from repotool.quantize.options import QuantizeOptions, Thresholds

FORMAT_VERSION = 1


@dataclass(frozen=True)
class FloatLayer:
    name: str
    weights: int
    reason: str


@dataclass(frozen=True)
class QuantizationResult:
    options: QuantizeOptions
    is_synthetic: bool
    sample_counts: Mapping[str, int]
    accuracy: Accuracy
    layer_count: int
    weight_count: int
    float_layers: tuple[FloatLayer, ...]
    source_bytes: int
    result_bytes: int

    @property
    def passed(self) -> bool:
        return not self.accuracy.faults(self.options.thresholds)

    def to_json(self) -> dict[str, Any]:
        options = self.options
        left = sum(layer.weights for layer in self.float_layers)
        return {
            "format_version": FORMAT_VERSION,
            "precision": options.precision,
            "base_precision": options.base,
            "method": options.method if options.precision in (Precision.FP8, Precision.INT8) else None,
            "synthetic_data": self.is_synthetic,
            "samples": dict(self.sample_counts),
            **verdict_json(self.accuracy, options.thresholds),
            "layers": self.layer_count,
            "quantized_weight_share": 1 - left / self.weight_count if self.weight_count else None,
            "float_layers": [asdict(layer) for layer in self.float_layers],
            "source_bytes": self.source_bytes,
            "result_bytes": self.result_bytes,
        }


def verdict_json(accuracy: Accuracy, thresholds: Thresholds) -> dict[str, Any]:
    faults = accuracy.faults(thresholds)
    return {
        "passed": not faults,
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
