"""Each sample repository is built by its one command, passes `validate --strict`, and gives sensible answers."""

import io
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.cli import run_repotool
from tests.support.served_models import Client
from tests.support.server import running_server

BUILD = Path(__file__).parents[2] / "sample_repos" / "build.py"


@contextmanager
def serving(sample, folder):
    subprocess.run([sys.executable, BUILD, sample, "--out", folder / sample], check=True)
    validation = run_repotool("validate", folder / sample, "--strict")
    assert validation.returncode == 0, validation.stdout
    with running_server(folder / sample, "--device=cpu") as server:
        yield Client(server, "grpc")


def test_sensor(tmp_path):
    with serving("sensor", tmp_path) as client:

        def average(sensor, reading, **flags):
            result = client.infer("smoother", {"reading": np.float32([[reading]])}, sequence_id=sensor, **flags)
            return result.as_numpy("average").item()

        def outliers(**inputs):
            result = client.infer("outliers", {name: np.float32(values) for name, values in inputs.items()})
            return np.flatnonzero(result.as_numpy("is_outlier")).tolist()

        assert [average(1, 8, sequence_start=True), average(2, 100, sequence_start=True)] == [8, 100]
        assert [average(1, 12), average(2, 0), average(1, 13, sequence_end=True)] == [9, 75, 10]
        assert outliers(readings=[20, 21, 35, 20, 22]) == [2]
        assert outliers(readings=[20, 21, 35, 20, 22], tolerance=[1.5]) == [2, 4]


@pytest.mark.integration
def test_sentiment(tmp_path):
    pytest.importorskip("transformers")
    texts = np.array([["A warm, funny film."], ["Dull, and far too long. " * 200]], object)
    with serving("sentiment", tmp_path) as client:
        result = client.infer("sentiment", {"text": texts})
    assert result.as_numpy("label").tolist() == [[b"POSITIVE"], [b"NEGATIVE"]]
    assert (result.as_numpy("score") > 0.9).all()


@pytest.mark.integration
def test_image(tmp_path):
    pytest.importorskip("transformers")
    photograph = io.BytesIO()
    pytest.importorskip("PIL.Image").fromarray(pytest.importorskip("skimage.data").coffee()).save(photograph, "JPEG")
    with serving("image", tmp_path) as client:
        with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*not a usable JPEG"):
            client.infer("image", {"image": np.array([[b"text"]], object)})
        result = client.infer("image", {"image": np.array([[photograph.getvalue()]], object)})
    assert result.as_numpy("label")[0, 0] == b"espresso"
