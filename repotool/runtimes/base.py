"""What every runtime offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from repotool.errors import RepotoolError
from repotool.extras import install_advice
from repotool.gpus import installed_driver, visible_gpus
from repotool.tensors.spec import Shape
from repotool.tensors.wire import Array


class ModelLoadError(RepotoolError):
    """The library refused the model file, or the device can't be used."""


class GpuSetupError(ModelLoadError):
    """The library can't use any GPU as it is installed: it lacks CUDA, or the driver is too old for it."""


class ModelRunError(RepotoolError):
    """The library refused the inputs, or failed while it ran them."""


class Runtime(ABC):
    """One loaded copy of a model, for one thread at a time. The constructor loads it, or raises a RepotoolError.

    Tensors are numpy arrays in host memory, typed as `DataType.dtype` says. Inputs may be read-only.
    """

    @abstractmethod
    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str] | None = None) -> dict[str, Array]:
        """The named outputs, or all of them. They are the caller's: no later run overwrites them."""

    def input_buffer(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """Where to assemble an input of the next run. On a GPU this is pinned memory, which saves a copy."""
        return np.empty(shape, dtype)

    @abstractmethod
    def close(self) -> None:
        """Release the model's memory, on the host and on the GPU."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def require_gpu(gpu: int, purpose: str) -> None:
    """Refuse before a CUDA library is touched: without a driver, some of them crash the process."""
    count = len(visible_gpus())
    if gpu >= count:
        found = f"only {count} can be seen" if count else "no NVIDIA GPU and driver were found"
        raise ModelLoadError(f"{purpose} needs GPU {gpu}, but {found}.", "`repotool doctor` lists the devices.")


def require_driver(library: str, cuda: str) -> None:
    """`cuda` is the version that the library was built for. A driver runs every one of its own major version."""
    driver, major = installed_driver(), int(cuda.partition(".")[0] or 0)
    if driver and driver.cuda[0] < major:
        raise GpuSetupError(
            f"{library} is built for CUDA {major}, and the driver is {driver}.",
            install_advice("gpu") if driver.cuda[0] >= 12 else "Update the driver to 525 or later.",
        )


def as_text(strings: Array) -> Array:
    """A BYTES tensor as `str` objects, for libraries that take only those."""
    try:
        texts = [each.decode() if isinstance(each, bytes) else str(each) for each in strings.flat]
    except UnicodeDecodeError as error:
        raise ModelRunError(f"A string input is not UTF-8 ({error}).") from error
    return np.array(texts, dtype=object).reshape(strings.shape)


def as_bytes(strings: Array) -> Array:
    """A tensor of text in any of numpy's forms, as `bytes` objects."""
    encoded = [bytes(each) if isinstance(each, bytes) else str(each).encode() for each in strings.flat]
    return np.array(encoded, dtype=object).reshape(strings.shape)
