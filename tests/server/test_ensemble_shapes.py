"""When a tensor gains or loses a batch axis on its way through an ensemble. The real Triton is held to the same."""

import numpy as np
import pytest

from tests.support.backends import write_python_model
from tests.support.cli import program_or_skip
from tests.support.served_models import Client, write_ensemble
from tests.support.server import running_server

# Answers with ones, in the shape that the request names, or else with its input's shape as the values.
SHAPER = """
def execute(self, requests):
    shape = json.loads(requests[0].parameters()).get(self.name)
    seen = np.array([requests[0].inputs()[0].shape()], np.int32)
    return [pb.InferenceResponse([pb.Tensor("y", np.ones(json.loads(shape), np.int32) if shape else seen)])]
def initialize(self, args):
    self.name = args["model_name"]
"""
TENSORS = 'input { name: "x" data_type: TYPE_INT32 dims: -1 } output { name: "y" data_type: TYPE_INT32 dims: -1 }'
BATCHING = {"batched": "max_batch_size: 8", "whole": ""}


@pytest.fixture(scope="module", params=["serve", pytest.param("tritonserver", marks=pytest.mark.integration)])
def server(request, tmp_path_factory):
    repository = tmp_path_factory.mktemp("shapes")
    for name, batching in BATCHING.items():
        write_python_model(repository / name, SHAPER)
        (repository / name / "config.pbtxt").write_text(f'backend: "python" {batching} {TENSORS}')
        for outer, settings in BATCHING.items():
            write_ensemble(repository, f"{name}_in_{outer}", [(name, "x", "y")], settings=settings)
    write_ensemble(repository, "whole_then_batched", [("whole", "x", "a"), ("batched", "a", "y")])
    options = {} if request.param == "serve" else {"command": [program_or_skip(request.param)]}
    with running_server(repository, "--exit-timeout-secs=1", **options) as running:
        yield running


@pytest.mark.parametrize(
    ("member", "outer", "made", "answered"),
    [
        ("batched", "batched", [2], (2,)),
        ("batched", "batched", [1, 2], (1, 2)),
        ("whole", "whole", [1, 2], (1, 2)),
        ("whole", "batched", [2], (1, 2)),
        ("whole", "batched", [1, 2], (1, 2)),
        ("batched", "whole", [1, 2], (2,)),
        ("batched", "whole", [2], (2,)),
    ],
)
def test_only_the_step_between_batching_and_not_changes_an_outputs_rank(server, member, outer, made, answered):
    x = np.ones((1, 3) if outer == "batched" else 3, np.int32)
    result = Client(server, "grpc").infer(f"{member}_in_{outer}", x, parameters={member: str(made)})
    assert result.as_numpy("y").shape == answered


def test_a_member_that_batches_gets_one_row_from_one_that_does_not(server):
    result = Client(server, "grpc").infer("whole_then_batched", np.ones((1, 3), np.int32), parameters={"whole": "[5]"})
    assert result.as_numpy("y").tolist() == [[1, 5]]


def test_an_ensembles_config_says_that_it_is_not_decoupled(server):
    assert server.json("/v2/models/whole_in_whole/config")["model_transaction_policy"] == {"decoupled": False}
