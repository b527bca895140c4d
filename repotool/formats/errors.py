"""Why a model file could not be read. Each kind has its own type, so that a rule can give it its own code."""

from pathlib import Path

from repotool.errors import RepotoolError

EXPORT_ADVICE = (
    "Build the model in Python, load the weights with load_state_dict, call eval(), and export it: "
    "torch.onnx.export(model, example_inputs, 'model.onnx'), or "
    "torch.export.save(torch.export.export(model, example_inputs), 'model.pt2'), or "
    "torch.jit.trace(model, example_inputs).save('model.pt')."
)


class ModelFileError(RepotoolError):
    """`fault` completes a sentence that begins with the file's name."""

    def __init__(self, path: Path, fault: str, help: str = "") -> None:
        super().__init__(f"{path} {fault}", help)
        self.args = (path, fault, help)  # What pickle passes back to the constructor.
        self.path = path
        self.fault = fault


class MissingFileError(ModelFileError):
    """Nothing is there, or it can't be opened."""


class LfsPointerError(ModelFileError):
    """A Git LFS pointer stands in for the content."""


class DamagedFileError(ModelFileError):
    """The file is empty, cut short or corrupt."""


class WrongFormatError(ModelFileError):
    """The file is something other than the model that was expected."""


class PickledWeightsError(WrongFormatError):
    """A `state_dict` or a pickled module, which holds no graph."""


class ExternalDataError(ModelFileError):
    """A file of weights that the model refers to is absent, cut short or out of reach."""


class LimitError(ModelFileError):
    """Reading would pass a stated limit. The runtime might still load the file."""


class SignatureUnavailableError(ModelFileError):
    """The file may be sound, but its signature can't be read here."""


def pickled_weights(path: Path) -> PickledWeightsError:
    fault = "was written by torch.save: it is a state_dict or a pickled module, with no graph to run."
    return PickledWeightsError(path, fault, EXPORT_ADVICE)
