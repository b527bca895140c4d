"""Triton's data types, under their names on the wire, in a config and in numpy."""

from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np


class DataType(StrEnum):
    """The value is the KServe v2 name. numpy is imported only when asked for, so that `validate` starts fast."""

    BOOL = "BOOL"
    UINT8 = "UINT8"
    UINT16 = "UINT16"
    UINT32 = "UINT32"
    UINT64 = "UINT64"
    INT8 = "INT8"
    INT16 = "INT16"
    INT32 = "INT32"
    INT64 = "INT64"
    FP16 = "FP16"
    FP32 = "FP32"
    FP64 = "FP64"
    BF16 = "BF16"
    BYTES = "BYTES"

    @property
    def config_name(self) -> str:
        return "TYPE_STRING" if self is DataType.BYTES else f"TYPE_{self.value}"

    @classmethod
    def from_config_name(cls, name: str) -> "DataType":
        return cls.BYTES if name == "TYPE_STRING" else cls(name.removeprefix("TYPE_"))

    @property
    def is_float(self) -> bool:
        return self.value.startswith(("FP", "BF"))

    @property
    def is_integer(self) -> bool:
        return "INT" in self.value

    @cached_property
    def element_size(self) -> int | None:
        """Bytes in one element; None for BYTES, whose elements vary."""
        if self is DataType.BYTES:
            return None
        return 1 if self is DataType.BOOL else int(self.value.lstrip("UINTFPB")) // 8

    @cached_property
    def dtype(self) -> "np.dtype[Any]":
        """BYTES is an object array of `bytes`; BF16 is `ml_dtypes.bfloat16`."""
        import numpy as np

        if self is DataType.BF16:
            import ml_dtypes

            bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return bfloat16
        return np.dtype("object" if self is DataType.BYTES else self.value.lower().replace("fp", "float"))

    @classmethod
    def from_dtype(cls, dtype: "np.dtype[Any]") -> "DataType":
        """Raises ValueError for a type that Triton doesn't have."""
        if dtype.kind in "OSUT":
            return cls.BYTES
        return cls(dtype.name.replace("bfloat", "bf").replace("float", "fp").upper())
