"""The DALI backend. Its pipelines are not read."""

from repotool.backends.releases import GENERAL_IMAGE
from repotool.backends.spec import BackendSpec, ModelKind

SPEC = BackendSpec("dali", "DALI", kinds=(ModelKind("dali", "model.dali"),), images=(GENERAL_IMAGE,))
