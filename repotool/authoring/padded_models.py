"""`--ragged` and `--pad-batch`: a user's ONNX file with padding inside it, checked against the file as it was."""

from pathlib import Path

from repotool.authoring.batch_axis import fixed_batch_size
from repotool.authoring.drafting import read_model
from repotool.authoring.torch_tools import export_with_filled_batches
from repotool.data import synthetic
from repotool.errors import RepotoolError
from repotool.formats.onnx_indices import index_limits
from repotool.formats.signature import ModelFormat, Signature
from repotool.graphs.files import load_graph, save_graph, upgrade_opset
from repotool.graphs.fixed_batch import with_filled_batches
from repotool.graphs.graph import Graph
from repotool.graphs.ragged import LEAST_OPSET, find_padding, padding_of, require_same_answers, with_ragged_inputs
from repotool.graphs.tokens import NotAnEncoderError, are_close, tolerance_of
from repotool.runtimes.base import ModelLoadError, ModelRunError
from repotool.tensors.spec import VARIABLE, TensorSpec

_TRIAL_LENGTH = 32


def padded_copy(signature: Signature, ragged: bool, scratch: Path) -> tuple[Signature, int | None]:
    """With the most rows that it takes, if there is a limit."""
    size = None if ragged else _fixed_size(signature)
    if size and signature.format is ModelFormat.TORCH_EXPORT:
        export_with_filled_batches(signature.path, size, path := scratch / "padded.pt2")
    elif signature.format is ModelFormat.ONNX:
        graph = load_graph(signature.path, scratch)
        path = scratch / "model.onnx"
        save_graph(_filled(graph, signature, size) if size else _ragged(graph, signature), path)
    else:
        raise RepotoolError(
            f"{signature.path} is {signature.format.label}, and no padding can be added to that.",
            "Give an ONNX file; or for --pad-batch, a torch.export program.",
        )
    return read_model(path), size


def _fixed_size(signature: Signature) -> int:
    if size := fixed_batch_size(signature):
        return size
    raise RepotoolError(
        f"{signature.path} can't take --pad-batch: its inputs and outputs don't all begin with one fixed size above 1.",
        "Leave the flag out, or export it again with a variable first axis.",
    )


def _ragged(graph: Graph, signature: Signature) -> Graph:
    if padding_of(graph):
        return graph
    try:
        ragged = with_ragged_inputs(upgrade_opset(graph, LEAST_OPSET, signature.path), find_padding(graph))
        require_same_answers(graph, ragged)
    except (NotAnEncoderError, ModelLoadError, ModelRunError) as error:
        raise RepotoolError(
            f"{signature.path} can't take --ragged: {error.cause.rstrip('.')}.", "Leave the flag out."
        ) from error
    return ragged


def _filled(graph: Graph, signature: Signature, size: int) -> Graph:
    """A row must get the same answer in any company."""
    filled = with_filled_batches(upgrade_opset(graph, LEAST_OPSET, signature.path), size)
    specs = [
        TensorSpec(each.name, each.datatype, each.shape)
        for each in signature.required_inputs
        if each.datatype and each.shape
    ]
    shapes = {spec.name: tuple(_TRIAL_LENGTH if n == VARIABLE else n for n in spec.shape) for spec in specs}
    ranges = {name: synthetic.SampleShapeRange(shape, shape) for name, shape in shapes.items()}
    batch = next(synthetic.synthetic_samples(specs, ranges, index_limits(signature.path)))
    with graph.open() as original, filled.open() as filling:
        together, alone = original.run(batch), filling.run({name: array[-1:] for name, array in batch.items()})
    if changed := next(
        (name for name in alone if not are_close(alone[name], together[name][-1:], tolerance_of(graph))), None
    ):
        raise RepotoolError(
            f"{signature.path} can't take --pad-batch: a row of its output {changed!r} depends on the other rows.",
            "Leave the flag out: its first axis is no batch.",
        )
    return filled
