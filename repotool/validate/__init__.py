"""The one loader, which sees a repository as Triton would; the rules that it checks on the way; reports and fixes."""

from repotool.validate.loader import check_ensemble, fails_when_polled, load_model
from repotool.validate.repository import Repository, load_repository

__all__ = ["Repository", "check_ensemble", "fails_when_polled", "load_model", "load_repository"]
