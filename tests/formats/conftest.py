import pytest

from tests.support.model_files import shared_files


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return shared_files(tmp_path_factory)
