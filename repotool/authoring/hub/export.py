"""Exporting a network to ONNX, and checking the pipeline around it against the original."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from repotool.authoring.hub.pretrained import Pretrained, Request, import_library
from repotool.errors import RepotoolError
from repotool.graphs.editing import renamed, replace_all
from repotool.graphs.files import load_graph
from repotool.graphs.graph import Graph, nested_graphs
from repotool.graphs.ragged import padding_of, ragged_batch
from repotool.tensors.wire import Array

_OPSET = 20  # The first with Gelu. Triton loads it from 24.05.
_RESULT = "repotool_result"  # The exporter names tensors after operators, and one of those is `embedding`.
_TOLERANCE = 1e-3  # Of the largest value.


def preprocessed(original: Pretrained, folder: Path) -> list[dict[str, Array]]:
    """The network's inputs for each trial, from the step that will be served."""
    for name, text in original.preprocess.files.items():
        (folder / name).write_text(text, "utf-8")
    module = importlib.import_module(f"repotool.authoring.hub.steps.{original.preprocess.module}")
    step = module.Step(folder, original.preprocess.parameters)
    return [{name: outputs[name] for name in original.inputs} for outputs in map(step.run, original.trials)]


def export_network(original: Pretrained, example: Request, output: str, scratch: Path) -> Graph:
    torch = import_library("torch")
    import_library("onnxscript")

    def forward(_: Any, *tensors: Any) -> Any:
        return original.forward(dict(zip(original.inputs, tensors, strict=True)))

    module = type("Exported", (torch.nn.Module,), {"forward": forward})()
    module.network = original.network
    # An axis of 1 would be taken for a fixed one.
    tensors = tuple(torch.from_numpy(np.concatenate([array] * 2)) for array in example.values())
    axes = tuple({0: "batch", 1: "length"} if tensor.ndim == 2 else {0: "batch"} for tensor in tensors)
    program = torch.onnx.export(
        module.eval(),
        tensors,
        input_names=list(original.inputs),
        output_names=[_RESULT],
        dynamic_shapes=(axes,),
        opset_version=_OPSET,
        dynamo=True,
        verbose=False,
    )
    program.save(scratch / "exported.onnx", external_data=True)
    graph = renamed(load_graph(scratch / "exported.onnx", scratch), {output: f"{output}/inner", _RESULT: output})
    graph.body.output[0].name = output
    for body in nested_graphs(graph.body):  # Their stack traces hold this machine's paths.
        parts: list[Any] = [body, *body.node, *body.input, *body.output, *body.initializer]
        for part in parts:
            replace_all(part.metadata_props, [])
    return graph


def check_export(graph: Graph, samples: Sequence[Request], expected: Sequence[Array], source: str) -> float:
    """Each sample alone, and all in one batch. Returns the largest error, as a share of the largest value."""
    with graph.open() as runtime:
        batches = [*([sample] for sample in samples), samples]
        actual = np.concatenate([next(iter(runtime.run(_joined(graph, each)).values())).ravel() for each in batches])
    wanted = np.concatenate([array.ravel() for array in expected] * 2)
    error = (
        np.abs(actual - wanted).max() / np.abs(wanted).max(initial=1e-12) if actual.shape == wanted.shape else np.inf
    )
    if not error <= _TOLERANCE:
        raise RepotoolError(
            f"The pipeline for {source} does not give the original's answers: it is off by {error:.2%} of the largest "
            "value. Nothing was written.",
            "Export the model with Optimum, and give the ONNX file to `repotool init`.",
        )
    return float(error)


def _joined(graph: Graph, samples: Sequence[Request]) -> dict[str, Array]:
    if padding_of(graph) is None:
        return {name: np.concatenate([each[name] for each in samples]) for name in samples[0]}
    return ragged_batch(samples)
