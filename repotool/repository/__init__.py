"""What a model repository is: its models and versions, and their configs as Triton completes them.

`repotool.validate.loader` fills these in from a folder, since loading and checking go step by step together.
"""

from repotool.repository.completion import with_instance_groups
from repotool.repository.diagnostics import Diagnostic, Severity
from repotool.repository.discovery import model_folders
from repotool.repository.model import LoadOptions, Model, Version

__all__ = ["Diagnostic", "LoadOptions", "Model", "Severity", "Version", "model_folders", "with_instance_groups"]
