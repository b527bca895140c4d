"""`config.pbtxt`: parse it with positions, write it, edit it keeping comments, and apply Triton's defaults."""

from repotool.config.defaults import normalized
from repotool.config.document import parse_config
from repotool.config.edit import rewrite_config
from repotool.config.json_form import config_from_json, config_to_json, override_json
from repotool.config.render import render_config, render_field
from repotool.config.schema import FieldPath, ModelConfig, copy_config, model_config_pb2, tensor_spec
from repotool.config.text import encode_config_text, read_config_text

__all__ = [
    "FieldPath",
    "ModelConfig",
    "config_from_json",
    "config_to_json",
    "copy_config",
    "encode_config_text",
    "model_config_pb2",
    "normalized",
    "override_json",
    "parse_config",
    "read_config_text",
    "render_config",
    "render_field",
    "rewrite_config",
    "tensor_spec",
]
