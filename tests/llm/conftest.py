import pytest

from tests.support.language_models import write_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny causal model and its tokenizer."""
    return write_checkpoint(tmp_path_factory.mktemp("checkpoints") / "tiny")
