"""Asking a served vLLM model for text, and asking `transformers` the same."""

import http.client
import json
from contextlib import closing

import pytest


def stream(server, model, prompt, inputs=None, **parameters):
    """Each event of `generate_stream` as it comes. Closing the generator hangs up."""
    body = {"text_input": prompt, "stream": True, "sampling_parameters": json.dumps(parameters), **(inputs or {})}
    with closing(http.client.HTTPConnection(server.http, timeout=120)) as connection:
        connection.request("POST", f"/v2/models/{model}/generate_stream", json.dumps(body))
        response = connection.getresponse()
        assert response.status == 200, response.read()
        yield from (json.loads(line.removeprefix(b"data:")) for line in response if line.strip())


def streamed_text(server, model, prompt, **parameters):
    return "".join(event["text_output"] for event in stream(server, model, prompt, **parameters))


class Direct:
    def __init__(self, location):
        transformers = pytest.importorskip("transformers")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(location)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(location, dtype="float32")

    def greedy(self, prompt, tokens, **options):
        inputs = self.tokenizer(prompt, return_tensors="pt")
        output = self.model.generate(**inputs, max_new_tokens=tokens, do_sample=False, **options)
        return self.tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
