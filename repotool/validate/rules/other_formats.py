"""A config against an OpenVINO model, and against a forest for FIL."""

from repotool.config.schema import parameter
from repotool.spelling import did_you_mean
from repotool.validate.backends import FIL_TYPES
from repotool.validate.model import Model
from repotool.validate.rule import Findings
from repotool.validate.rules.backend import INVALID_PARAMETER, NOT_IN_RELEASE
from repotool.validate.rules.signatures import MISSING_TENSOR, RUNTIME_MISMATCH, Comparison, accepts, overlaps

_IS_CLASSIFIER_SINCE = "25.09"


def check_openvino(comparison: Comparison) -> Findings:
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


def check_fil_config(model: Model) -> Findings:
    config = model.config
    if config.backend != "fil":
        return
    model_type = parameter(config, "model_type")
    if model_type is not None and model_type not in FIL_TYPES:
        where = ("parameters", "model_type", "value")
        yield INVALID_PARAMETER.at(
            model, where, f"FIL has no model_type '{model_type}'.", did_you_mean(model_type, FIL_TYPES)
        )
    release = model.options.triton_release
    old_name, new_name = parameter(config, "output_class"), parameter(config, "is_classifier")
    if old_name is None and new_name is None:
        help = 'Add parameters { key: "output_class" value { string_value: "true" } }, or "false" for a regression.'
        yield INVALID_PARAMETER.at(model, ("parameters",), "FIL must be told whether the model is a classifier.", help)
    elif old_name is None and release and release < _IS_CLASSIFIER_SINCE:
        message = f"FIL knows is_classifier only from Triton {_IS_CLASSIFIER_SINCE}."
        yield NOT_IN_RELEASE.at(model, ("parameters", "is_classifier", "key"), message, "Name it output_class.")
    if (old_name or new_name or "").lower() == "true" and parameter(config, "threshold") is None:
        help = 'Add parameters { key: "threshold" value { string_value: "0.5" } }.'
        yield INVALID_PARAMETER.at(model, ("parameters",), "FIL needs a threshold for a classifier.", help)
    if not (config.input and config.output):
        message = "The fil backend completes nothing, and needs the input input__0 and the output output__0."
        yield MISSING_TENSOR.at(
            model, ("output" if config.input else "input",), message, "`repotool init` writes them."
        )


def check_fil(comparison: Comparison) -> Findings:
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
