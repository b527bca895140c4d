"""The FIL backend, for forests of XGBoost, LightGBM and Treelite."""

from collections.abc import Iterator

from repotool.backends.releases import GENERAL_IMAGE
from repotool.backends.spec import BackendSpec, ChosenFile, ConfigFault, ModelKind
from repotool.config import ModelConfig
from repotool.config.schema import parameter
from repotool.formats.signature import ModelFormat
from repotool.spelling import did_you_mean

MODEL_TYPES = {
    "xgboost": ModelKind("fil", "xgboost.model"),
    "xgboost_json": ModelKind("fil", "xgboost.json", ModelFormat.XGBOOST_JSON),
    "xgboost_ubj": ModelKind("fil", "xgboost.ubj", ModelFormat.XGBOOST_UBJ),
    "lightgbm": ModelKind("fil", "model.txt", ModelFormat.LIGHTGBM),
    "treelite_checkpoint": ModelKind("fil", "checkpoint.tl"),
}
_IS_CLASSIFIER_SINCE = "25.09"


def _choose_file(config: ModelConfig) -> ChosenFile:
    if kind := MODEL_TYPES.get(parameter(config, "model_type") or "xgboost"):
        return config.default_model_filename or kind.filename, kind.format
    return config.default_model_filename or None, None


def _check_config(config: ModelConfig, release: str | None) -> Iterator[ConfigFault]:
    model_type = parameter(config, "model_type")
    if model_type is not None and model_type not in MODEL_TYPES:
        message, help = f"FIL has no model_type '{model_type}'.", did_you_mean(model_type, MODEL_TYPES)
        yield ConfigFault("invalid-parameter", ("parameters", "model_type", "value"), message, help)
    old_name, new_name = parameter(config, "output_class"), parameter(config, "is_classifier")
    if old_name is None and new_name is None:
        message = "FIL must be told whether the model is a classifier."
        help = 'Add parameters { key: "output_class" value { string_value: "true" } }, or "false" for a regression.'
        yield ConfigFault("invalid-parameter", ("parameters",), message, help)
    elif old_name is None and release and release < _IS_CLASSIFIER_SINCE:
        message = f"FIL knows is_classifier only from Triton {_IS_CLASSIFIER_SINCE}."
        yield ConfigFault("not-in-release", ("parameters", "is_classifier", "key"), message, "Name it output_class.")
    if (old_name or new_name or "").lower() == "true" and parameter(config, "threshold") is None:
        help = 'Add parameters { key: "threshold" value { string_value: "0.5" } }.'
        yield ConfigFault("invalid-parameter", ("parameters",), "FIL needs a threshold for a classifier.", help)
    if not (config.input and config.output):
        message = "The fil backend completes nothing, and needs the input input__0 and the output output__0."
        where = ("output" if config.input else "input",)
        yield ConfigFault("missing-tensor", where, message, "`repotool init` writes them.")


SPEC = BackendSpec(
    "fil",
    "FIL",
    aliases=("xgboost", "lightgbm"),
    kinds=tuple(MODEL_TYPES.values()),
    choose_file=_choose_file,
    is_checked=True,
    check_config=_check_config,
    needs_config=True,
    images=(GENERAL_IMAGE,),
)
