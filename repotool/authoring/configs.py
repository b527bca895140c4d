"""The config that suits a signature, with the comments that a colleague would leave in it."""

from collections.abc import Sequence

from repotool.authoring.batch_axis import Batching
from repotool.backends import SPECS, backend_spec, fil, onnxruntime, python, pytorch
from repotool.config import FieldPath, ModelConfig, model_config_pb2, render_config
from repotool.errors import RepotoolError
from repotool.formats.ragged import as_sent, is_ragged, lengths_of, token_outputs
from repotool.formats.signature import ModelFormat, ModelTensor, Signature
from repotool.tensors.spec import format_shape

Comments = dict[FieldPath, str]


KIND_BY_FORMAT = {kind.format: kind for spec in reversed(SPECS.values()) for kind in spec.kinds}  # The first wins.
KIND_BY_FORMAT[ModelFormat.TORCH_EXPORT] = pytorch.PACKAGE  # Once it is compiled.


def config_text(signature: Signature, name: str, batching: Batching, filename: str = "") -> str:
    """`filename` is the model file's name in its version folder, where that is not the usual one."""
    return render_config(*build_config(signature, name, batching, filename))


def self_describing_config_text(name: str, max_batch_size: int, filename: str = "") -> str:
    """For a Python model that has `auto_complete_config`."""
    config = ModelConfig(
        name=name, backend=python.SPEC.name, default_model_filename="" if filename == "model.py" else filename
    )
    config.max_batch_size = max_batch_size
    return render_config(config, {("max_batch_size",): "auto_complete_config may raise this, and adds the tensors."})


def build_config(
    signature: Signature, name: str, batching: Batching, filename: str = ""
) -> tuple[ModelConfig, Comments]:
    kind = KIND_BY_FORMAT[signature.format]
    config = ModelConfig(name=name, backend=kind.backend)
    if kind.format in (ModelFormat.TENSORRT, ModelFormat.TORCH_AOTI):
        config.platform = kind.platform
    if filename not in ("", kind.filename):
        config.default_model_filename = filename
    config.max_batch_size = batching.max_batch_size
    comments: Comments = {}
    if batching.max_batch_size:
        comments["max_batch_size",] = "The most rows in one batch. The batch axis comes first, and `dims` leave it out."
        config.dynamic_batching.SetInParent()
        comments["dynamic_batching",] = "Run waiting requests together. `repotool analyze` tunes this."
    else:
        reason = f": {batching.reason}" if batching.reason else ""
        comments["max_batch_size",] = f"No batching{reason}.\nSo `dims` are whole shapes."
    add_tensors(config, comments, "input", signature.required_inputs)
    add_tensors(config, comments, "output", signature.outputs)
    _place_instances(config, comments, signature)
    if kind in fil.SPEC.kinds:
        _describe_forest(config, comments, signature)
    return config, comments


def ragged_config_text(signature: Signature, name: str, max_batch_size: int, filename: str = "") -> str:
    config, comments = build_config(as_sent(signature), name, Batching(max_batch_size), filename)
    set_ragged(config, signature)
    config.instance_group.add(count=1)
    comments["instance_group",] = "Left out, a CPU would get two, which would split the batches and compete for cores."
    comments["batch_input",] = "The model pads each row to the longest, so requests of any lengths share a batch."
    return render_config(config, comments)


def set_ragged(config: ModelConfig, signature: Signature) -> None:
    """Make an encoder's config suit a file that pads inside itself, or one that doesn't. Clients see no change."""
    for tensor in config.input:
        tensor.allow_ragged_batch = is_ragged(signature)
    config.ClearField("batch_input")
    config.ClearField("batch_output")
    if not is_ragged(signature):
        return
    # A length for each row. An element count is for a whole request, which may have several.
    kind, source = model_config_pb2.BatchInput.BATCH_ITEM_SHAPE_FLATTEN, [signature.inputs[0].name]
    for name in (each.name for each in config.input):
        config.batch_input.add(kind=kind, target_name=[lengths_of(name)], data_type="TYPE_INT32", source_input=[name])
    for name in (each.name for each in config.output if each.name in token_outputs(signature)):
        config.batch_output.add(kind="BATCH_SCATTER_WITH_INPUT_SHAPE", target_name=[name], source_input=source)


def add_tensors(config: ModelConfig, comments: Comments, side: str, tensors: Sequence[ModelTensor]) -> None:
    batched = config.max_batch_size > 0
    for index, tensor in enumerate(tensors):
        assert tensor.datatype is not None and tensor.shape is not None
        dims = tensor.shape[batched:]
        entry = getattr(config, side).add(name=tensor.name, data_type=tensor.datatype.config_name, dims=dims or [1])
        if not dims and batched:
            entry.reshape.SetInParent()
            comments[side, index, "dims"] = (
                "One value for each row: `dims` can't be empty, so `reshape` drops this axis."
            )
        elif not dims:
            comments[side, index, "dims"] = "A scalar: `dims` can't be empty."
        elif any(tensor.axis_names[batched:]) and backend_spec(config.backend) is onnxruntime.SPEC:
            labels = (tensor.axis_name(axis) or str(size) for axis, size in enumerate(tensor.shape))
            comments[side, index, "dims"] = f"In the model: [{', '.join(labels)}]"


def require_servable(signature: Signature) -> None:
    """Refuse a model whose tensors no config could describe."""
    sides = (("input", signature.inputs), ("output", signature.outputs))
    for side, tensor in ((side, tensor) for side, tensors in sides for tensor in tensors):
        subject = f"{signature.path} has the {side} {tensor.name!r}"
        is_torchscript = signature.format is ModelFormat.TORCHSCRIPT
        if tensor.unsupported or (is_torchscript and tensor.datatype in pytorch.NOT_IN_TORCHSCRIPT):
            kind = tensor.unsupported or tensor.datatype
            raise RepotoolError(f"{subject} of type {kind}, which Triton can't carry.", _help_for(signature, tensor))
        if not tensor.name:
            raise RepotoolError(f"{signature.path} has an {side} without a name.", _naming_advice(side))
        is_sure = not tensor.optional and tensor.name not in signature.unsure_outputs
        if signature.format is ModelFormat.ONNX and is_sure and tensor.shape is None:
            raise RepotoolError(
                f"{subject} with no declared rank, or a wrong one, which Triton takes for a scalar.",
                "Export the model again with its true shape declared. Any of its sizes may be variable.",
            )
        if 0 in (tensor.shape or ()) and not tensor.optional:
            raise RepotoolError(
                f"{subject} of shape {format_shape(tensor.shape or ())}, and Triton allows no axis of size 0.",
                "Export the model again with that axis variable.",
            )
    if signature.outputs_known and not signature.outputs:
        raise RepotoolError(f"{signature.path} has no outputs.", "Export the model again.")


def _naming_advice(side: str) -> str:
    """It is OpenVINO's converter that leaves tensors unnamed."""
    return f"Name it and save the model again. In OpenVINO: model.{side}s[0].get_tensor().set_names({{'{side}'}})."


def _help_for(signature: Signature, tensor: ModelTensor) -> str:
    if tensor.unsupported in ("sequence", "map"):
        return (
            "Export the model with plain tensors. For a scikit-learn classifier, "
            "that is skl2onnx.to_onnx(model, X, options={'zipmap': False})."
        )
    if signature.format is ModelFormat.ONNX:
        return "Export the model again, with a cast to or from an ordinary type."
    return "Wrap the model in a module whose forward takes ordinary tensors, and returns a tensor or a tuple of them."


def _place_instances(config: ModelConfig, comments: Comments, signature: Signature) -> None:
    kinds = model_config_pb2.ModelInstanceGroup
    spec = backend_spec(config.backend)
    if spec.instance_kinds == ("KIND_CPU",):
        config.instance_group.add(kind=kinds.KIND_CPU)
        comments["instance_group",] = f"Triton's {spec.title} backend takes only CPU instances."
    elif config.platform == pytorch.PACKAGE.platform:
        on_cpu = signature.details.get("device", "cpu") == "cpu"
        config.instance_group.add(kind=kinds.KIND_CPU if on_cpu else kinds.KIND_GPU)
        comments["instance_group",] = "The package runs only on the kind of device that it was compiled for."


def _describe_forest(config: ModelConfig, comments: Comments, signature: Signature) -> None:
    classes = int(signature.details.get("classes", 0))
    parameters = {"model_type": signature.format.value, "output_class": str(bool(classes)).lower()}
    comments["parameters", "output_class"] = (
        "Also called is_classifier from Triton 25.09. Every release knows this name."
    )
    if classes:
        # These objectives give a class and no scores.
        has_scores = signature.details["objective"] not in ("multi:softmax", "binary:hinge")
        parameters |= {"predict_proba": str(has_scores).lower(), "threshold": "0.5"}
        config.output[0].dims[-1] = classes if has_scores else 1
        comments["parameters", "predict_proba"] = "true: a score for each class. false: the class id, with dims [ 1 ]."
    for key, value in parameters.items():
        config.parameters[key].string_value = value
