"""Whether a model's config should batch, and how large a batch to allow."""

from dataclasses import dataclass

from repotool.errors import RepotoolError
from repotool.formats.first_axis import batch_axis_doubt, labelled_tensors
from repotool.formats.signature import ModelFormat, Signature
from repotool.tensors.spec import VARIABLE, format_shape

DEFAULT_MAX_BATCH_SIZE = 32
_DEFAULT_FOR_TREES = 4096  # A row costs a forest almost nothing.
_TREES = (ModelFormat.XGBOOST_JSON, ModelFormat.XGBOOST_UBJ, ModelFormat.LIGHTGBM)
_LARGEST_BOUND_TAKEN = 1024  # A higher bound is an exporter's way to say "any", and no size to serve with.
_REEXPORT = {
    ModelFormat.ONNX: "export it again with a variable first axis on every input and output: "
    "torch.onnx.export(..., dynamic_shapes=({0: 'batch'},)), or dynamic_axes with the older exporter",
    ModelFormat.TENSORRT: "build the engine again, with a variable first axis whose profile starts at 1",
    ModelFormat.OPENVINO: "export it again with a variable first axis, or call model.reshape with -1 there",
    ModelFormat.TORCH_EXPORT: "export it again with a variable first axis on every input and output: "
    "dynamic_shapes=({0: torch.export.Dim('batch', max=64)},), and an example of at least 2 rows",
}
_REEXPORT[ModelFormat.TORCH_AOTI] = _REEXPORT[ModelFormat.TORCH_EXPORT]


@dataclass(frozen=True)
class Batching:
    max_batch_size: int
    reason: str = ""  # Why it is 0, where the user didn't ask for that.
    advice: str = ""  # What the user should know, as whole sentences.


def choose_batching(signature: Signature, requested: int | None = None) -> Batching:
    """For a signature whose shapes are all known. `requested` overrules a doubt, but not what Triton would refuse."""
    if requested == 0:
        return Batching(0)
    if obstacle := _obstacle(signature):
        remedy = _REEXPORT.get(signature.format, "give every input and output a variable first axis")
        if fixed_batch_size(signature) and signature.format in (ModelFormat.ONNX, ModelFormat.TORCH_EXPORT):
            remedy = f"give --pad-batch, or {remedy}"
        if requested:
            raise RepotoolError(
                f"{signature.path} can't take --max-batch-size {requested}: {obstacle}.",
                f"Leave the flag out, or {remedy}.",
            )
        return Batching(0, obstacle, f"Batching is off: {obstacle}. To batch, {remedy}.")
    doubt = batch_axis_doubt(signature)
    if doubt and not requested:
        advice = f"Batching is off: {doubt}. If the first axis is a batch axis after all, give --max-batch-size."
        return Batching(0, doubt, advice)
    bound = _largest_batch(signature)
    if requested and bound and requested > bound:
        raise RepotoolError(
            f"{signature.path} takes batches of at most {bound}, so --max-batch-size {requested} is too large.",
            f"Give {bound} or less, or make the model again with a higher bound.",
        )
    advice = f"Batching is on as you asked, but {doubt}. Compare batched answers with single ones." if doubt else ""
    return Batching(requested or _default_size(signature, bound), advice=advice)


def fixed_batch_size(signature: Signature) -> int | None:
    """The size above 1 that every tensor begins with."""
    sizes = {(tensor.shape or (1,))[0] for _, tensor in labelled_tensors(signature)}
    return min(sizes) if len(sizes) == 1 and min(sizes) > 1 else None


def _default_size(signature: Signature, bound: int | None) -> int:
    if bound and (bound <= _LARGEST_BOUND_TAKEN or signature.format is ModelFormat.TENSORRT):
        return bound
    return _DEFAULT_FOR_TREES if signature.format in _TREES else DEFAULT_MAX_BATCH_SIZE


def _largest_batch(signature: Signature) -> int | None:
    """Triton uses the first profile unless a config says otherwise."""
    limits = [bounds.maximum[0] for profile in signature.profiles[:1] for bounds in profile.values() if bounds.maximum]
    return min((limit for limit in limits if limit != VARIABLE), default=None)


def _obstacle(signature: Signature) -> str:
    """Why Triton could not batch the model at all."""
    if not signature.required_inputs:
        return "the model has no inputs"
    for label, tensor in labelled_tensors(signature):
        if not tensor.shape:
            return f"{label} is a scalar"
        if tensor.shape[0] != VARIABLE:
            return f"the first axis of {label}, {format_shape(tensor.shape)}, is fixed"
    for name, bounds in (signature.profiles or ({},))[0].items():
        if bounds.minimum and bounds.minimum[0] > 1:
            return f"input {name!r} takes no fewer than {bounds.minimum[0]} rows"
    return ""
