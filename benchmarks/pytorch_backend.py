"""The PyTorch backend beside a bare PyTorch loop, at one batch size, on a transformer with random weights.

Three ways to run the same TorchScript file take turns. `bare` copies a ready batch from pinned memory, runs it, and
copies the answer back. `backend` is one instance, given one-row requests to gather and scatter. `served` is
`repotool serve` under `repotool perf`, over HTTP. Exits with 1 if either is below 85% of `bare`.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch

from tests.support.backends import CPU, GPU, loaded, request_for, source_of
from tests.support.cli import run_repotool
from tests.support.server import running_server

TARGET = 0.85
NAME = "encoder"
VOCABULARY = 1000
# Layers, width and tokens. On a GPU that is BERT-base, in FP32.
SIZES = {"cuda": (12, 768, 128), "cpu": (2, 256, 32)}
_CONFIG = """\
backend: "pytorch"
max_batch_size: {batch}
input [ {{ name: "ids" data_type: TYPE_INT64 dims: [ {tokens} ] }} ]
output [ {{ name: "embedding" data_type: TYPE_FP32 dims: [ {width} ] }} ]
dynamic_batching {{ max_queue_delay_microseconds: 20000 }}
instance_group [ {{ count: 1 kind: {kind} }} ]
optimization {{ cuda {{ graphs: {graphs} }} }}
parameters {{ key: "INTRA_OP_THREAD_COUNT" value {{ string_value: "1" }} }}
"""


class Layer(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        linear, norm = torch.nn.Linear, torch.nn.LayerNorm
        self.project, self.merge = torch.nn.Sequential(norm(width), linear(width, 3 * width)), linear(width, width)
        self.feed = torch.nn.Sequential(
            norm(width), linear(width, 4 * width), torch.nn.GELU(), linear(4 * width, width)
        )

    def forward(self, x):
        query, key, value = self.project(x).unflatten(2, (-1, 64)).transpose(1, 2).chunk(3, dim=1)
        attended = torch.nn.functional.scaled_dot_product_attention(query, key, value)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Encoder(torch.nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, width), *(Layer(width) for _ in range(layers)))

    def forward(self, ids):
        return self.layers(ids).mean(dim=1)


def write_model(repository, device, batch, graphs):
    layers, width, tokens = SIZES[device]
    kind = "KIND_GPU" if device == "cuda" else "KIND_CPU"
    config = _CONFIG.format(batch=batch, tokens=tokens, width=width, kind=kind, graphs=str(graphs).lower())
    source = source_of(repository / NAME, config)
    (source.folder / "config.pbtxt").write_text(config)
    torch.manual_seed(0)
    with torch.no_grad():
        traced = torch.jit.trace(Encoder(layers, width).eval(), torch.zeros(2, tokens, dtype=torch.int64))
    traced.save(source.version_folder / "model.pt")
    return source


def rows_per_second(step, batch, seconds):
    for _ in range(5):
        step()
    started, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        step()
        steps += 1
    return steps * batch / elapsed


def served_rate(server, batch, seconds):
    load = ["--concurrency", 3 * batch, "--duration", f"{seconds}s", "--warmup", "1s"]
    process = run_repotool("perf", NAME, "--url", server.http, *load, "--format", "json")
    result = json.loads(process.stdout or "{}")
    if not result or result["errors"]:
        sys.exit(f"The load failed.\n{process.stdout}{process.stderr}")
    return result["throughput_rps"]


def compare(source, device, seconds, rounds):
    batch = source.config.max_batch_size
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(batch, SIZES[device][2]))
    requests = [request_for(source, ids=each[None]) for each in ids]
    module = torch.jit.load(source.version_folder / "model.pt", map_location=device)
    ready = torch.from_numpy(ids).pin_memory() if device == "cuda" else torch.from_numpy(ids)

    @torch.inference_mode()
    def bare():
        return module(ready.to(device, non_blocking=True)).cpu().numpy()

    with loaded(source, GPU if device == "cuda" else CPU) as instance, running_server(source.folder.parent) as server:
        ways = {
            "bare": lambda: rows_per_second(bare, batch, seconds),
            "backend": lambda: rows_per_second(lambda: instance.execute(requests), batch, seconds),
            "served": lambda: served_rate(server, batch, seconds),
        }
        rates = [{way: measure() for way, measure in ways.items()} for _ in range(rounds)]
        answers = [response.outputs["embedding"][0] for response in instance.execute(requests).responses]
        np.testing.assert_allclose(answers, bare(), atol=1e-3)
        counts = server.statistics(NAME)
    print(f"The server's mean batch was {counts['inference_count'] / counts['execution_count']:.1f} of {batch} rows.")
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SIZES, default="cuda")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--graphs", action="store_true", help="give the backend CUDA graphs")
    parser.add_argument("--repo", type=Path, help="write the model to this repository, and keep it")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; pass --device cpu")
    warnings.filterwarnings("ignore", ".*torch.jit")
    torch.set_num_threads(1)
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if options.device == 'cuda' else 'the CPU'}")
    with tempfile.TemporaryDirectory() as scratch:
        source = write_model(options.repo or Path(scratch), options.device, options.batch, options.graphs)
        rates = compare(source, options.device, options.seconds, options.rounds)
    ratios = {way: [each[way] / each["bare"] for each in rates] for way in rates[0]}
    for way, shares in ratios.items():
        rate = statistics.median(each[way] for each in rates)
        print(f"{way:8} {rate:8.0f} rows/s  {statistics.median(shares):4.0%}  ({min(shares):.0%} to {max(shares):.0%})")
    return int(min(map(statistics.median, ratios.values())) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
