"""The source graph at the wanted precision, with any choice of layers left in float."""

from collections.abc import Collection, Sequence

from repotool.graphs.graph import Graph
from repotool.output.progress import Progress
from repotool.precision import Precision
from repotool.quantize import dynamic, qdq
from repotool.quantize.calibration import observe
from repotool.quantize.fast_fp8 import with_fast_fp8
from repotool.quantize.half import HALF_TYPES, HalfConverter, find_overflows
from repotool.quantize.layers import Layer
from repotool.quantize.options import QuantizeOptions
from repotool.quantize.qdq import apply_patches
from repotool.quantize.samples import SampleBatch
from repotool.quantize.widen import Widener
from repotool.runtimes.base import Runtime


class Variants:
    """The constructor calibrates."""

    def __init__(
        self,
        graph: Graph,
        layers: Sequence[Layer],
        candidates: Sequence[Layer],
        batches: Sequence[SampleBatch],
        options: QuantizeOptions,
        progress: Progress,
    ) -> None:
        self._graph, self._layers = graph, layers
        self._is_fp8 = options.precision is Precision.FP8
        self._patches = {}
        if options.precision.is_quantized:
            make_patches = dynamic.make_patches if options.dynamic else qdq.make_patches
            self._patches = make_patches(graph, observe(graph, candidates, batches, progress), options, progress)
        self._converter = None
        self._widener = Widener()
        if half := HALF_TYPES.get(options.base):
            quantized = apply_patches(graph, self._patches, self._patches)
            overflows = find_overflows(quantized, half, batches, progress)
            # A layer left in float has its own product, under another name.
            overflows |= {name.removesuffix("/product") for name in overflows}
            self._converter = HalfConverter(half, overflows)

    def render(self, chosen: Collection[Layer]) -> tuple[Graph, list[Layer]]:
        """The graph, and those of the chosen layers that did take the precision."""
        graph = apply_patches(self._graph, self._patches, chosen) if self._patches else self._graph
        if self._converter is None:
            return graph, list(chosen)
        if self._patches:
            return self._converter.convert(graph)[0], list(chosen)
        graph, converted = self._converter.convert(graph, {each.node.output[0] for each in {*self._layers} - {*chosen}})
        return graph, [layer for layer in chosen if layer.node.output[0] in converted]

    def open(self, graph: Graph, *, exact: bool) -> Runtime:
        """A runtime that rounds wherever a GPU would."""
        graph = self._widener.widen(graph, rounding=True) if self._converter else graph
        return (with_fast_fp8(graph) if self._is_fp8 and not exact else graph).open()
