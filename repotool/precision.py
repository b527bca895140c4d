"""The precisions in which weights, activations and KV caches are kept."""

from enum import StrEnum


class Precision(StrEnum):
    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    FP8 = "fp8"
    INT8 = "int8"
    FP4 = "fp4"
    INT4 = "int4"

    @property
    def label(self) -> str:
        return self.value.upper()

    @property
    def is_quantized(self) -> bool:
        return self.torch_name is None

    @property
    def bits(self) -> int:
        return int(self.value.lstrip("bfpint"))

    @property
    def torch_name(self) -> str | None:
        """None for those that take quantization."""
        return {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}.get(self.value)


def precision_named(text: object) -> Precision | None:
    """From an engine's or a checkpoint's word for it, such as `half`, `fp8_e4m3` or `W4A16_AWQ`."""
    word = str(text).lower()
    if word in ("half", "float"):
        return Precision.FP16 if word == "half" else Precision.FP32
    marks = {
        Precision.BF16: ("bfloat16", "bf16"),
        Precision.FP16: ("float16", "fp16"),
        Precision.FP32: ("float32", "fp32"),
        Precision.FP4: ("fp4",),
        Precision.INT4: ("int4", "w4", "awq", "gptq", "4bit", "bitsandbytes"),
        Precision.FP8: ("fp8",),
        Precision.INT8: ("int8", "w8"),
    }
    return next((precision for precision, each in marks.items() if any(mark in word for mark in each)), None)
