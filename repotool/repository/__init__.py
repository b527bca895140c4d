"""The one loader: a repository or a model as Triton would see it, with every fault found on the way."""

from repotool.repository.discovery import model_folders
from repotool.repository.loader import check_ensemble, load_model
from repotool.repository.repository import Repository, load_repository
from repotool.validate.diagnostics import Diagnostic, Severity
from repotool.validate.model import LoadOptions, Model, Version

__all__ = [
    "Diagnostic",
    "LoadOptions",
    "Model",
    "Repository",
    "Severity",
    "Version",
    "check_ensemble",
    "load_model",
    "load_repository",
    "model_folders",
]
