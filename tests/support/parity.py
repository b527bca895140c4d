"""The embedded server and the real Triton, side by side on the same repository."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from google.protobuf.json_format import MessageToDict
from tritonclient.utils import InferenceServerException

from tests.support.cli import program_or_skip
from tests.support.served_models import Client
from tests.support.server import RunningServer, running_server

PROTOCOLS = ("http", "grpc")
STATUSES = {
    "invalid": {"http": "400", "grpc": "INVALID_ARGUMENT"},
    "not found": {"http": "404", "grpc": "NOT_FOUND"},
    "internal": {"http": "500", "grpc": "INTERNAL"},
    "unsupported": {"http": "501", "grpc": "UNIMPLEMENTED"},
    "unavailable": {"http": "503", "grpc": "UNAVAILABLE"},
}


@dataclass
class Pair:
    triton: RunningServer
    embedded: RunningServer

    def observe(self, scenario):
        """What `scenario(server)` returns on Triton, and on the embedded server. They run at once, to save time."""
        for server in (self.triton, self.embedded):
            assert server.process.poll() is None, f"an earlier test ended the {server.repository.name} server"
        with ThreadPoolExecutor(2) as threads:
            return tuple(threads.map(scenario, (self.triton, self.embedded)))

    def agree(self, scenario):
        """What both servers show, which must be the same."""
        on_triton, on_embedded = self.observe(scenario)
        assert on_embedded == on_triton, f"\nTriton:   {on_triton}\nembedded: {on_embedded}"
        return on_triton

    def clients_agree(self, protocol, scenario):
        return self.agree(lambda server: scenario(Client(server, protocol)))


@contextmanager
def running_pair(folder, write_repository, *flags):
    """Each server has its own copy of the repository, so that a test may change it."""
    triton = program_or_skip("tritonserver")
    for name in ("triton", "embedded"):
        write_repository(folder / name)
    flags = (*flags, "--exit-timeout-secs=1")
    servers = [running_server(folder / "triton", *flags, command=[triton]), running_server(folder / "embedded", *flags)]
    with ExitStack() as running:
        with ThreadPoolExecutor(2) as threads:
            pair = Pair(*threads.map(running.enter_context, servers))
        yield pair


def outcome(call, *arguments, **options):
    """The status of a failed call of tritonclient's, or else what it returned, as plain data."""
    try:
        return plain(call(*arguments, **options))
    except InferenceServerException as error:
        return plain(error)


def plain(result):
    if isinstance(result, InferenceServerException):
        return (result.status() or "error in the stream").removeprefix("StatusCode.")
    if hasattr(result, "DESCRIPTOR"):
        return MessageToDict(result, preserving_proto_field_name=True)
    if not hasattr(result, "as_numpy"):
        return result
    response = plain(result.get_response())
    arrays = {each["name"]: (each["datatype"], result.as_numpy(each["name"])) for each in response.get("outputs", ())}
    return {
        "from": tuple(response.get(key, "") for key in ("model_name", "model_version", "id")),
        **{name: (datatype, array.shape, array.tolist()) for name, (datatype, array) in arrays.items()},
    }


def counts(server, model):
    """The statistics that don't depend on the clock."""
    statistics = server.statistics(model)
    return {
        "inferences": statistics["inference_count"],
        "executions": statistics["execution_count"],
        **{name: entry["count"] for name, entry in statistics["inference_stats"].items()},
        **{f"batches of {entry['batch_size']}": entry["compute_infer"]["count"] for entry in statistics["batch_stats"]},
    }


def counted(server, model, action):
    """What `action` returned, and by how much it changed the model's counts."""
    before, result = counts(server, model), action()
    changes = {name: count - before.get(name, 0) for name, count in _settled_counts(server, model).items()}
    return result, {name: change for name, change in changes.items() if change}


def _settled_counts(server, model):
    """Triton counts a request just after it has answered."""
    previous = None
    while (current := counts(server, model)) != previous:
        previous = current
        time.sleep(0.05)
    return current
