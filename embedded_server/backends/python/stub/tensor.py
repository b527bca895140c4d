"""`pb_utils.Tensor`. Its data is always in host memory."""

import importlib
from functools import cache
from typing import Any

import numpy as np

from embedded_server.backends.python.stub.errors import TritonModelException, require_text
from repotool.runtimes.torch_arrays import to_array, to_tensor
from repotool.tensors.datatypes import DataType
from repotool.tensors.wire import Array

# As in TRITONSERVER_DataType.
_TYPE_ORDER = "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 BYTES BF16"
TYPE_NUMBERS = {DataType(name): number for number, name in enumerate(_TYPE_ORDER.split(), start=1)}
_DLPACK_CPU = (1, 0)


@cache
def type_number(dtype: np.dtype[Any]) -> int | None:
    """None for what Triton refuses, which includes numpy's unicode strings."""
    try:
        return None if dtype.kind in "UT" or not dtype.isnative else TYPE_NUMBERS[DataType.from_dtype(dtype)]
    except ValueError:
        return None


class Tensor:
    __slots__ = ("_array", "_name")

    def __init__(self, name: str, array: Array) -> None:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"Tensor {name!r} must be made from a numpy.ndarray, not {type(array).__name__}")
        if not name:
            raise TritonModelException("Tensor name cannot be an empty string.")
        if type_number(array.dtype) is None:
            help = " Make strings with dtype=np.object_." if array.dtype.kind in "UT" else ""
            raise TritonModelException(f"NumPy dtype is not supported. Tensor {name!r} has {array.dtype}.{help}")
        self._name = name if type(name) is str else require_text(name, "A tensor's name")
        self._array = np.asarray(array)

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int | None:
        return type_number(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, stream: Any = None, **options: Any) -> Any:
        if self._array.dtype.kind in "OS":
            raise TritonModelException("DLPack does not have support for string tensors.")
        if self._array.dtype.name == "bfloat16":
            return to_tensor(_torch("BF16"), self._array).__dlpack__()
        exported: Any = np.require(self._array, requirements=["C", "W"])
        return exported.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    @staticmethod
    def from_dlpack(name: str, tensor: Any) -> "Tensor":
        """`tensor` is a capsule, or has `__dlpack__`. One on a GPU is copied to the host."""
        if not hasattr(tensor, "__dlpack__") and type(tensor).__name__ != "PyCapsule":
            raise TritonModelException(f"{type(tensor).__name__} is not a DLPack capsule, and has no __dlpack__.")
        try:
            array = np.from_dlpack(tensor if hasattr(tensor, "__dlpack__") else _Capsule(tensor))
        except (BufferError, RuntimeError):  # numpy takes neither BF16 nor GPU memory, and leaves the capsule unused.
            torch = _torch("BF16 or GPU")
            array = to_array(torch, torch.from_dlpack(tensor).cpu())
        if not array.flags.c_contiguous:
            raise TritonModelException(
                "DLPack tensor is not contiguous. Only contiguous DLPack tensors that are stored in C-Order are "
                "supported."
            )
        return Tensor(name, array)


class _Capsule:
    """numpy takes only objects that make a capsule, and not the capsule itself."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


def _torch(kind: str) -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise TritonModelException(f"Passing a {kind} tensor through DLPack needs PyTorch to be installed.") from error
