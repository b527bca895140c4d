"""What each layer's input looks like on real data, in memory that doesn't grow with the number of samples."""

import math
from collections.abc import Sequence

import numpy as np

from repotool.data.fitting import Sample
from repotool.errors import RepotoolError
from repotool.graphs.graph import Graph, attribute
from repotool.output.progress import Progress
from repotool.quantize.layers import Layer
from repotool.quantize.samples import SampleBatch, real_tokens
from repotool.tensors.wire import Array

_MOST_ROWS = 2048
_MOST_KEPT_VALUES = 1 << 28  # 1 GiB, over all layers.


class Observation:
    """The exact extremes of each channel, and a random choice of the rows that the layer multiplies by its matrix."""

    def __init__(self, layer: Layer, rows_per_batch: int) -> None:
        self._layer = layer
        self._rows_per_batch = rows_per_batch
        self._generator = np.random.default_rng(0)
        self._parts: list[Array] = []
        self.lowest: Array = np.array(np.inf, np.float32)
        self.highest: Array = np.array(-np.inf, np.float32)

    @property
    def rows(self) -> Array:
        """[rows, groups x depth]. For a convolution, a row is the patch under the kernel."""
        if len(self._parts) > 1:
            self._parts = [np.concatenate(self._parts)]
        return self._parts[0]

    @property
    def is_usable(self) -> bool:
        return bool(np.isfinite(self.lowest).all() and np.isfinite(self.highest).all())

    def add(self, activation: Array, inputs: Sample) -> None:
        """Padding counts towards the extremes, but no scale or weight is fitted to it."""
        if not activation.size:
            return
        if self._layer.is_convolution:
            values: Array = activation.reshape(-1)
            rows = self._choose_patches(activation)
        else:
            values = activation.reshape(-1, activation.shape[-1])
            is_real = real_tokens(inputs, activation.shape)
            eligible = np.arange(len(values)) if is_real is None else np.flatnonzero(is_real)
            rows = values[eligible[self._choose(len(eligible))]]
        self.lowest = np.minimum(self.lowest, values.min(axis=0))
        self.highest = np.maximum(self.highest, values.max(axis=0))
        self._parts.append(rows)

    def _choose(self, count: int) -> Array:
        return self._generator.choice(count, min(count, self._rows_per_batch), replace=False)

    def _choose_patches(self, images: Array) -> Array:
        """The stride is ignored: patches at any position are alike."""
        kernel = self._layer.weight.shape[2:]
        dilations = attribute(self._layer.node, "dilations") or [1] * len(kernel)
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
        pads = attribute(self._layer.node, "pads") or [span // 2 for span in spans] * 2
        if any(pads):
            images = np.pad(images, [(0, 0), (0, 0), *zip(pads[: len(kernel)], pads[len(kernel) :], strict=True)])
        windows = np.lib.stride_tricks.sliding_window_view(images, spans, tuple(range(2, images.ndim)))
        steps = [1] * images.ndim + list(dilations)
        windows = np.moveaxis(windows[tuple(slice(None, None, step) for step in steps)], 1, images.ndim - 1)
        positions = windows.shape[: images.ndim - 1]
        patches: Array = windows[np.unravel_index(self._choose(math.prod(positions)), positions)]
        return patches.reshape(len(patches), -1)


def observe(
    graph: Graph, layers: Sequence[Layer], batches: Sequence[SampleBatch], progress: Progress
) -> dict[Layer, Observation]:
    """Matrix products that read the same tensor share an observation."""
    sites: dict[Layer | str, Layer] = {_site(layer): layer for layer in layers}
    width = sum(layer.depth * layer.groups for layer in sites.values())
    rows_per_batch = math.ceil(min(_MOST_ROWS, _MOST_KEPT_VALUES / width) / len(batches))
    observations = {site: Observation(layer, rows_per_batch) for site, layer in sites.items()}
    computed = sorted({layer.activation for layer in layers} - {value.name for value in graph.body.input})
    with graph.exposing(computed).open() as runtime:
        for batch in progress.track(batches, "Calibrating"):
            inputs = batch.load()
            tensors = inputs | runtime.run(inputs, computed)
            for site, layer in sites.items():
                observations[site].add(tensors[layer.activation], inputs)
    for site, layer in sites.items():
        if not observations[site].is_usable:
            raise RepotoolError(
                f"The input of layer {layer.name!r} is empty, NaN or infinite in the original model, on this data.",
                "Check the data's preprocessing, or leave the layer out with --exclude.",
            )
    return {layer: observations[_site(layer)] for layer in layers}


def _site(layer: Layer) -> Layer | str:
    return layer if layer.is_convolution else layer.activation
