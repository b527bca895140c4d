"""The signature of an ONNX encoder that pads inside its graph, as `repotool.graphs.ragged` makes it."""

from dataclasses import replace

from repotool.formats.signature import ModelFormat, ModelTensor, Signature
from repotool.tensors.spec import VARIABLE

TOKENS = "all_tokens"  # The first axis of a flat tensor.


def lengths_of(name: str) -> str:
    """The input that Triton adds for this one. Each has its own, so that a malformed request shifts no other's rows."""
    return f"{name}_lengths"


def is_ragged(signature: Signature) -> bool:
    flat = [each.name for each in signature.inputs if each.axis_names == (TOKENS,)]
    others = [each.name for each in signature.inputs if each.name not in flat]
    return signature.format is ModelFormat.ONNX and bool(flat) and others == list(map(lengths_of, flat))


def token_outputs(signature: Signature) -> list[str]:
    return [each.name for each in signature.outputs if each.axis_name(0) == TOKENS]


def as_sent(signature: Signature) -> Signature:
    """What clients see of a ragged model."""

    def in_rows(tensor: ModelTensor) -> ModelTensor:
        is_flat = tensor.axis_name(0) == TOKENS
        return replace(tensor, shape=(VARIABLE, *(tensor.shape or ())), axis_names=()) if is_flat else tensor

    inputs = tuple(in_rows(each) for each in signature.inputs if each.axis_name(0) == TOKENS)
    return replace(signature, inputs=inputs, outputs=tuple(map(in_rows, signature.outputs)))
