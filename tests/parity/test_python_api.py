"""What a `model.py` sees, on both servers."""

import json

import pytest

from tests.support.parity import outcome
from tests.support.served_models import row

pytestmark = pytest.mark.integration

SEEN = {
    "arguments": "return {**self.args, 'model_config': None, 'model_repository': None}",
    "the config": "config = json.loads(self.args['model_config'])\n"
    "return [config[key] for key in ('input', 'parameters', 'instance_group', 'default_model_filename')]",
    "folders": "return [__name__, os.path.relpath(pb.get_model_dir(), self.args['model_repository'])]",
    "the request": "return [request.request_id(), request.correlation_id(), request.flags(), request.timeout(),"
    " sorted(request.requested_output_names()), sorted(json.loads(request.parameters())), request.is_cancelled()]",
    "a tensor": "return [x.name(), x.shape(), x.is_cpu(), x.as_numpy().flags.writeable, str(x.as_numpy().dtype)]",
    "DLPack": "return pb.Tensor.from_dlpack('copy', x.to_dlpack()).as_numpy().tolist()",
    "constants": "return {name: int(getattr(pb, name)) for name in dir(pb) if name.startswith('TRITONSERVER_')}",
    "types": "return [[name, np.dtype(kind).name, pb.numpy_to_triton_type(np.dtype(kind).type)]"
    " for name, kind in sorted(pb.TRITON_STRING_TO_NUMPY.items())]",
    "strings": "data = pb.serialize_byte_tensor(np.array([b'a', 'bc', 1], object))\n"
    "return [data.hex(), str(pb.deserialize_bytes_tensor(data))]",
    "readiness": "return [pb.is_model_ready('alone'), pb.is_model_ready('alone', '7'), pb.is_model_ready('absent')]",
    "BLS": "return show(call('alone', x).exec())",
    "BLS, together": "calls = [call(model, x).async_exec() for model in ('alone', 'fork')]\n"
    "return list(map(show, await asyncio.gather(*calls)))",
    "BLS of an unknown model": "return call('absent', x).exec().error().message()",
    "BLS of an unknown version": "return show(call('alone', x, model_version=7).exec())",
    "BLS of a model that fails": "return show(call('alone', x, parameters={'raise': True}).exec())",
    "BLS of a stream": "return list(map(show, call('repeat', x).exec(decoupled=True)))",
    "BLS of a stream, awaited": "return list(map(show, await call('repeat', x).async_exec(decoupled=True)))",
    "BLS of a stream, as one response": "return show(call('repeat', x).exec())",
    "BLS of one response, as a stream": "return list(map(show, call('alone', x).exec(decoupled=True)))",
    "BLS of a sequence": "return show(call('oldest', x, correlation_id=77, flags=3).exec())",
    "a metric": "self.family = pb.MetricFamily('seen', 'Seen.', pb.MetricFamily.GAUGE)\n"
    "metric = self.family.Metric(labels={'a': 'b'})\nmetric.set(2)\nmetric.increment(-0.5)\nreturn metric.value()",
}
REFUSED = [
    "pb.Tensor('y', np.array(['unicode']))",
    "pb.Tensor('y', [1])",
    "pb.Tensor('', np.ones(1))",
    "pb.InferenceResponse([None])",
    "pb.InferenceResponse(error='text')",
    "pb.TritonError(ValueError())",
    "pb.Logger.log_info(1)",
    "pb.InferenceRequest(model_name='alone', inputs=[x])",
]
CODES = ["UNKNOWN", "INTERNAL", "NOT_FOUND", "INVALID_ARG", "UNAVAILABLE", "UNSUPPORTED", "ALREADY_EXISTS", "CANCELLED"]


def run(pair, code, protocol="grpc"):
    parameters = {"code": code, "other": 1}
    return pair.clients_agree(
        protocol, lambda client: outcome(client.infer, "script", row(4, 5), parameters=parameters, request_id="r")
    )


@pytest.mark.parametrize("case", SEEN)
def test_what_a_model_sees(pair, case):
    assert json.loads(run(pair, SEEN[case])["y"][2][0][0])


@pytest.mark.parametrize("code", REFUSED)
def test_what_a_model_may_not_do(pair, code):
    seen = run(pair, f"try: {code}\nexcept Exception as error: return type(error).__name__")
    assert json.loads(seen["y"][2][0][0]) in ("TypeError", "TritonModelException")


@pytest.mark.parametrize("code", CODES)
def test_an_error_code_becomes_a_status(pair, protocol, code):
    assert isinstance(
        run(pair, f"return pb.InferenceResponse(error=pb.TritonError('', pb.TritonError.{code}))", protocol), str
    )
