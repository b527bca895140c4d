import signal

import pytest

from repotool.cli import main
from tests.support.model_files import shared_files


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return shared_files(tmp_path_factory)


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "models"


@pytest.fixture
def init(repository, capsys):
    """Run `repotool init ... --repo REPOSITORY` in this process, check its status, and return what it printed."""

    def run(*arguments, status=0, with_repo=True):
        with pytest.raises(SystemExit) as exit_request:
            main(["init", *map(str, arguments), *(["--repo", str(repository)] * with_repo)])
        printed = "".join(capsys.readouterr())
        assert exit_request.value.code == status and "unexpected" not in printed, printed
        return printed

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)
