"""A config against an OpenVINO model, and against a forest for FIL."""

from repotool.config.schema import parameter
from repotool.validate.rule import Diagnostics
from repotool.validate.rules.signatures import RUNTIME_MISMATCH, FileComparison, accepts, overlaps


def check_openvino(comparison: FileComparison) -> Diagnostics:
    """The backend converts types as needed, and sets the batch size itself."""
    config, signature = comparison.model.config, comparison.signature
    if all(tensor.name for tensor in (*signature.inputs, *signature.outputs)):
        yield from comparison.check_names("input", comparison.fed_names()[: len(config.input)], need_all=True)
        yield from comparison.check_names("output", comparison.fetched_names(), need_all=False)
    if (parameter(config, "RESHAPE_IO_LAYERS") or "").lower() != "yes":
        for pair in comparison.pairs():
            if pair.actual.shape:
                # Only for an input of a model that batches may -1 stand for a size that the file fixes.
                is_lenient = pair.is_input and config.max_batch_size > 0
                yield from comparison.check_shape(pair, overlaps if is_lenient else accepts)


def check_fil(comparison: FileComparison) -> Diagnostics:
    model, config = comparison.model, comparison.model.config
    outputs = [entry for entry in comparison.fetched_names() if entry[1] != "treeshap_output"]
    yield from comparison.check_names("input", comparison.fed_names(), need_all=False, rule=RUNTIME_MISMATCH)
    yield from comparison.check_names("output", outputs, need_all=False, rule=RUNTIME_MISMATCH)
    classes = int(comparison.signature.details.get("classes", 0))
    for pair in comparison.pairs():
        yield from comparison.check_type(pair, RUNTIME_MISMATCH)
        yield from comparison.check_shape(pair, overlaps, RUNTIME_MISMATCH) if pair.is_input else ()
        gives_scores = classes and not pair.is_input and (parameter(config, "predict_proba") or "").lower() == "true"
        if gives_scores and pair.configured.dims[-1] not in (classes, -1):
            message = f"With predict_proba, {comparison.file} gives a score for each of {classes} classes."
            yield RUNTIME_MISMATCH.at(model, (*pair.path, "dims"), message, f"Write dims: [ {classes} ].")
