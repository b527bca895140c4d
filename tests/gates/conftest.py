import pytest

from tests.support.cli import run_repotool
from tests.support.gated_models import write_topic


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """The ensemble `topic` and its two members, with goldens. Tests change only copies of it."""
    repository = tmp_path_factory.mktemp("recorded")
    write_topic(repository)
    run_repotool("golden", "record", repository, check=True)
    return repository
