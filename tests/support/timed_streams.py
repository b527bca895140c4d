"""An OpenAI-compatible server, and a Triton model, whose tokens come at known times."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

TIMED_CONFIG = """
backend: "python"
model_transaction_policy { decoupled: true }
input [
  { name: "text_input" data_type: TYPE_STRING dims: [1] },
  { name: "stream" data_type: TYPE_BOOL dims: [1] optional: true },
  { name: "sampling_parameters" data_type: TYPE_STRING dims: [1] optional: true },
  { name: "return_num_output_tokens" data_type: TYPE_BOOL dims: [1] optional: true },
  { name: "return_finish_reason" data_type: TYPE_BOOL dims: [1] optional: true }
]
output [
  { name: "text_output" data_type: TYPE_STRING dims: [-1] },
  { name: "num_output_tokens" data_type: TYPE_UINT32 dims: [-1] },
  { name: "finish_reason" data_type: TYPE_STRING dims: [-1] }
]
"""
TIMED_MODEL = """
import json, threading, time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            asked = json.loads(pb_utils.get_input_tensor_by_name(request, "sampling_parameters").as_numpy()[0])
            threading.Thread(target=stream, args=(request.get_response_sender(), asked, time.monotonic())).start()

def stream(sender, asked, start):
    total, size, final = asked["max_tokens"], asked.get("chunk", 1), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
    for sent in range(0, total, size):
        time.sleep(max(0, start + asked.get("ttft", 0) + sent * asked.get("itl", 0) - time.monotonic()))
        if sent >= 4 and asked.get("fault"):
            error = pb_utils.InferenceResponse(error=pb_utils.TritonError("out of memory"))
            return sender.send(error if asked["fault"] == "error" else None, final)
        tokens = min(size, total - sent)
        is_last = sent + tokens == total
        tensors = [
            pb_utils.Tensor("text_output", np.array([b" the" * tokens], object)),
            pb_utils.Tensor("num_output_tokens", np.array([tokens], np.uint32)),
            pb_utils.Tensor("finish_reason", np.array([b"length" if is_last else b"None"], object)),
        ]
        sender.send(pb_utils.InferenceResponse(tensors), final if is_last else 0)
"""


def write_timed_model(repository, name="timed"):
    """Takes `ttft`, `itl`, `chunk` and `fault` among its sampling parameters."""
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "config.pbtxt").write_text(TIMED_CONFIG)
    (repository / name / "1/model.py").write_text(TIMED_MODEL)
    return repository


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        start = time.monotonic()
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body))
        if refused := self.server.settings.get("refuses", set()) & body.keys():
            content = json.dumps({"detail": f"Unexpected fields: {refused}"}).encode()
            self.wfile.write(b"HTTP/1.1 422 No\r\nContent-Length: %d\r\n\r\n%b" % (len(content), content))
            return
        self.close_connection = not self.server.chunked
        framing = b"Transfer-Encoding: chunked" if self.server.chunked else b"Connection: close"
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n%b\r\n\r\n" % framing)
        with suppress(ConnectionError):
            self.stream(body, start, **self.server.settings)

    def stream(self, body, start, ttft=0, itl=0, chunk=1, usage=True, fault=None, every=2, refuses=()):
        total, is_chat = body["max_tokens"], "messages" in body
        fault = fault if next(self.server.numbers) % every == every - 1 else None
        self.event({"choices": [{"delta": {"role": "assistant", "content": ""}} if is_chat else {"text": ""}]})
        for sent in range(0, total, chunk):
            time.sleep(max(0, start + ttft + sent * itl - time.monotonic()))
            if sent >= 2 and fault:
                return self.fail(fault)
            text = " the" * min(chunk, total - sent)
            self.event({"choices": [{"delta": {"content": text}} if is_chat else {"text": text}]})
        self.event({"choices": [{"delta": {}, "finish_reason": "length"}]})
        if usage and "stream_options" in body:
            self.event({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": total}})
        self.write(b"data: [DONE]\n\n")
        return self.write(b"")

    def fail(self, fault):
        if fault == "dropped":
            self.close_connection = True
            return
        endings = {
            "error": b'data: {"error": {"message": "out of memory"}}\n\ndata: [DONE]\n\n',
            "aborted": b'data: {"choices": [{"finish_reason": "abort"}]}\n\ndata: [DONE]\n\n',
            "garbled": b"data: {not json\n\n",
            "half an event": b'data: {"choices": [{"del',
            "ended early": b": nothing more\n\n",
        }
        self.write(endings[fault])
        self.write(b"")

    def event(self, content):
        self.write(b"data: %b\r\n\r\n" % json.dumps(content).encode())

    def write(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data) if self.server.chunked else data)

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request, client_address):
        """Clients hang up on idle connections."""


@contextmanager
def timed_openai_server(chunked=True, **settings):
    """Yields the server, with its `url` and the `requests` that it has had."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.settings, server.requests, server.numbers = settings, [], count()
        server.chunked = chunked
        server.url = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
