"""Making each build: its files, and the configs that it needs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from analyzer.builds.original import Original
from repotool.authoring.configs import KIND_BY_FORMAT, set_ragged
from repotool.authoring.drafting import read_model, version_files
from repotool.authoring.hub.pipeline import SOURCE_FILE
from repotool.config import ModelConfig, copy_config
from repotool.config.devices import moved_to_cpu
from repotool.engine.build import BuildOptions, build_and_install
from repotool.engine.build_process import BuilderSettings
from repotool.engine.profiles import ShapeOptions, format_profile
from repotool.engine.toolchain import choose_toolchain
from repotool.errors import RepotoolError
from repotool.formats.sidecar import PlanRuntime
from repotool.formats.signature import ModelFormat
from repotool.graphs.files import load_graph, save_graph, upgrade_opset
from repotool.graphs.graph import Graph
from repotool.graphs.packing import packed
from repotool.graphs.ragged import LEAST_OPSET, require_same_answers, with_ragged_inputs
from repotool.output.progress import Progress
from repotool.precision import Precision
from repotool.quantize.dynamic import with_approximate_gelu
from repotool.quantize.layers import find_layers
from repotool.quantize.options import DEFAULT_THRESHOLDS, QuantizeOptions
from repotool.quantize.quantizer import quantize_model
from repotool.quantize.static import quantize_statically
from repotool.runtimes.openvino import import_openvino

BUCKET_PARAMETER = "pad_to_multiple_of"
_BUCKET_TOKENS = 16


class Layout(StrEnum):
    """How texts of different lengths come to share a batch."""

    AS_SENT = ""
    PADDED = "padded"
    UNPADDED = "no-padding"
    BUCKETS = "buckets"


@dataclass(frozen=True)
class Made:
    configs: Mapping[str, ModelConfig]  # Of the model, and of its tokenizer.
    files: Mapping[str, Path]  # By their place in a version's folder.
    note: str = ""


@dataclass(frozen=True)
class Maker:
    """Each method raises RepotoolError with the reason why there is no such build."""

    original: Original
    folder: Path  # Empty, and for one build.
    progress: Progress

    def as_it_is(self, layout: Layout) -> Made:
        return self._onnx(self.original.graph, layout, is_exact=True)

    def dynamic_int8(self, layout: Layout) -> Made:
        layers = find_layers(self.original.graph)
        if 2 * sum(each.weight_count for each in layers if each.is_convolution) > sum(
            each.weight_count for each in layers
        ):
            raise RepotoolError("Dynamic INT8 would slow its convolutions.")
        graph = self._quantized(replace(self._options(Precision.INT8), dynamic=True))
        return self._onnx(with_approximate_gelu(graph), layout)

    def static_int8(self, layout: Layout) -> Made:
        graph = upgrade_opset(self.original.graph, LEAST_OPSET, self.original.source.path)
        path = quantize_statically(graph, self.original.sets.calibration, self.folder)
        return self._onnx(load_graph(path, self.folder), layout)

    def fp16(self, layout: Layout) -> Made:
        return self._onnx(self._quantized(self._options(Precision.FP16, base=Precision.FP16)), layout)

    def openvino(self, layout: Layout) -> Made:
        openvino, path = import_openvino("It"), self.folder / "model.xml"
        try:
            openvino.save_model(openvino.Core().read_model(self.original.source.path), path, compress_to_fp16=False)
        except RuntimeError as error:
            raise RepotoolError(f"OpenVINO can't read the model: {' '.join(str(error).split())[-200:]}") from error
        return self._made(path, layout)

    def tensorrt(self, layout: Layout, precision: Precision) -> Made:
        original, size = self.original, self.original.model.config.max_batch_size
        longest = original.tokenizer and int(original.tokenizer.config.parameters["max_length"].string_value)
        options = BuildOptions(
            model=original.source.signature,
            repository=self.folder / "engines",
            name=original.model.name,
            quantize=self._options(precision, base=Precision.FP16),
            toolchain=choose_toolchain(PlanRuntime.TENSORRT, (), (precision,)),
            shapes=ShapeOptions(({}, {}, {"*": (size, longest)} if longest else {}), size),
            thresholds_for=DEFAULT_THRESHOLDS.__getitem__,
            settings=BuilderSettings(),
            samples=original.samples,
        )
        outcome = build_and_install(options, self.folder, self.progress)
        if outcome.plan is None:
            verdict = outcome.engine_check or outcome.quantization or {}
            raise RepotoolError(f"It loses accuracy: {verdict['faults'][0]}.")
        shapes = "; ".join(format_profile(outcome.profile))
        return replace(self._made(outcome.plan, layout), note=f"The engine takes only these shapes: {shapes}.")

    def _options(self, precision: Precision, base: Precision = Precision.FP32) -> QuantizeOptions:
        return QuantizeOptions(precision, DEFAULT_THRESHOLDS[precision], base)

    def _quantized(self, options: QuantizeOptions) -> Graph:
        """Whatever its own gate says, since each build meets the gate as it will be served."""
        return quantize_model(self.original.source, self.original.samples, options, self.folder, self.progress)[0]

    def _onnx(self, graph: Graph, layout: Layout, is_exact: bool = False) -> Made:
        if self.original.padding and layout in (Layout.PADDED, Layout.UNPADDED):
            graph = upgrade_opset(graph, LEAST_OPSET, self.original.source.path)
            graph = with_ragged_inputs(packed(graph) if layout is Layout.UNPADDED else graph, self.original.padding)
            if is_exact:  # The samples may be all of one length, and would then show no fault in the padding.
                require_same_answers(self.original.graph, graph)
        save_graph(graph, self.folder / "model.onnx")
        return self._made(self.folder / "model.onnx", layout)

    def _made(self, path: Path, layout: Layout) -> Made:
        model, tokenizer, signature = self.original.model, self.original.tokenizer, read_model(path)
        config = copy_config(model.written)
        # What the user left to auto-complete is written out, since another backend would complete it otherwise.
        config.max_batch_size = model.config.max_batch_size
        for side in ("input", "output"):
            getattr(config, side).extend(() if getattr(config, side) else getattr(model.config, side))
        if model.config.HasField("dynamic_batching"):
            config.dynamic_batching.SetInParent()
        config.ClearField("default_model_filename")
        if self.original.padding:
            set_ragged(config, signature)
        if signature.format is not ModelFormat.ONNX:
            _set_backend(config, signature.format)
        configs = {model.name: config}
        if tokenizer:
            configs[tokenizer.name] = copy_config(tokenizer.written)
            configs[tokenizer.name].parameters.pop(BUCKET_PARAMETER, None)
            if layout is Layout.BUCKETS:
                configs[tokenizer.name].parameters[BUCKET_PARAMETER].string_value = str(_BUCKET_TOKENS)
        record = model.versions[-1].folder / SOURCE_FILE
        return Made(configs, {**({SOURCE_FILE: record} if record.is_file() else {}), **version_files(signature)})


def _set_backend(config: ModelConfig, format: ModelFormat) -> None:
    """ONNX Runtime's settings go."""
    kind = KIND_BY_FORMAT[format]
    config.backend, config.platform = kind.backend, kind.platform if format is ModelFormat.TENSORRT else ""
    config.ClearField("parameters")
    config.ClearField("optimization")
    if format is ModelFormat.OPENVINO:
        config.CopyFrom(moved_to_cpu(config))
