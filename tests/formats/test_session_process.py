"""The child in which ONNX Runtime opens graphs must neither linger nor hang."""

from contextlib import closing

import psutil

from repotool.formats import onnx_session_process
from repotool.formats.onnx_session_process import SessionProcess
from sample_repos.dense import dense_network
from tests.support.server import wait_until

MODEL = dense_network((4, 2)).SerializeToString(), "ORT_DISABLE_ALL"


def child_that_answers(sessions):
    before = psutil.Process().children()
    assert "y" in sessions.request(*MODEL)["outputs"]
    [child] = (each for each in psutil.Process().children() if each not in before)
    return child


def test_an_idle_child_ends_and_another_takes_the_next_graph():
    with closing(SessionProcess()) as sessions:
        child = child_that_answers(sessions)
        wait_until(lambda: not child.is_running())
        assert child_that_answers(sessions) != child


def test_a_child_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(onnx_session_process, "_IDLE_SECONDS", 600)
    with closing(SessionProcess()) as sessions:
        child = child_that_answers(sessions)
        child.suspend()
        monkeypatch.setattr(onnx_session_process, "TIME_LIMIT_SECONDS", 0.1)
        assert sessions.request(*MODEL) is None
        assert not child.is_running()
