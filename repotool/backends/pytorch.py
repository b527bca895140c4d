"""The PyTorch backend: TorchScript, and AOTInductor packages."""

from repotool.backends.releases import GENERAL_IMAGE
from repotool.backends.spec import SWITCH, WHOLE_NUMBER, BackendSpec, ModelKind
from repotool.formats.signature import ModelFormat
from repotool.tensors.datatypes import DataType

TORCHSCRIPT = ModelKind("pytorch", "model.pt", ModelFormat.TORCHSCRIPT, "pytorch_libtorch")
CALL_PATHS_SINCE = "26.05"
PACKAGE = ModelKind("pytorch", "model.pt2", ModelFormat.TORCH_AOTI, "torch_aoti", since="26.03")
NOT_IN_TORCHSCRIPT = (DataType.BF16, DataType.UINT16, DataType.UINT32, DataType.UINT64)

SPEC = BackendSpec(
    "pytorch",
    "PyTorch",
    aliases=("torch", "torchscript", "libtorch"),
    kinds=(TORCHSCRIPT, PACKAGE),
    is_inferred=True,
    has_python_runtime=True,
    is_checked=True,
    parameters={
        **dict.fromkeys(["DISABLE_OPTIMIZED_EXECUTION", "INFERENCE_MODE", "DISABLE_CUDNN"], SWITCH),
        **dict.fromkeys(["ENABLE_WEIGHT_SHARING", "ENABLE_CACHE_CLEANING"], SWITCH),
        **dict.fromkeys(["INTRA_OP_THREAD_COUNT", "INTER_OP_THREAD_COUNT"], WHOLE_NUMBER),
    },
    needs_exact_inputs=True,
    needs_config=True,
    embedded_optimizations=("cuda.graphs",),
    thread_parameter="INTRA_OP_THREAD_COUNT",
    images=(GENERAL_IMAGE,),
)
