"""What `repotool serve` survives: version swaps, killed instances, hang-ups, overload, and a long run.

Every request carries a number of its own, which must come back in its answer. Exits 1 if a trial fails.
Usage: python -m benchmarks.server_endurance [swaps] [kills] [overload] [soak]
"""

import asyncio
import itertools
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import grpc
import numpy as np
import psutil
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.backends import write_python_model
from tests.support.served_models import ADDER_CONFIG, write_adder, write_ensemble, write_probe
from tests.support.server import RunningServer, running_server

SWAPS, KILLS, OVERLOAD_SECONDS, SOAK_MINUTES = 100, 20, 60, 10
SLOW_CAPACITY = 20  # Requests a second.
_SLOW = f"""
def execute(self, requests):
    time.sleep(len(requests) / {SLOW_CAPACITY})
    return [pb.InferenceResponse([pb.Tensor("y", each.inputs()[0].as_numpy())]) for each in requests]
"""


class Load:
    """Sends numbered requests over both protocols, and counts what becomes of them."""

    def __init__(self, server: RunningServer) -> None:
        self.server = server
        self.outcomes: Counter[str] = Counter()
        self._numbers = itertools.count(1)
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(grpc.aio.insecure_channel(server.grpc))

    async def ask(self, model: str, protocol: str, width: int = 2, patience: float | None = None) -> str:
        """Every model adds some constant to x, so y[0] - y[1] is the request's number."""
        x = np.zeros(width, np.int32)
        x[0] = number = next(self._numbers)
        try:
            async with asyncio.timeout(patience):
                answer = await {"http": self._http, "grpc": self._grpc}[protocol](model, str(number), x)
        except TimeoutError:
            answer = "hung up"
        except aiohttp.ClientError as error:
            answer = type(error).__name__
        if not isinstance(answer, str):
            request_id, y = answer
            answer = "right" if (request_id, y[0] - y[1]) == (str(number), number) else "WRONG"
        self.outcomes[answer] += 1
        return answer

    async def _http(self, model: str, request_id: str, x: np.ndarray):
        tensor = {"name": "x", "datatype": "INT32", "shape": [1, len(x)], "data": x.tolist()}
        body = {"id": request_id, "inputs": [tensor], "outputs": [{"name": "y"}]}
        async with self._session.post(f"http://{self.server.http}/v2/models/{model}/infer", json=body) as response:
            content = json.loads(await response.read())
            return (content["id"], content["outputs"][0]["data"]) if response.ok else str(response.status)

    async def _grpc(self, model: str, request_id: str, x: np.ndarray):
        tensor = {"name": "x", "datatype": "INT32", "shape": [1, len(x)]}
        request = service_pb2.ModelInferRequest(
            model_name=model, id=request_id, inputs=[tensor], outputs=[{"name": "y"}], raw_input_contents=[x.tobytes()]
        )
        try:
            response = await self._stub.ModelInfer(request)
        except grpc.aio.AioRpcError as error:
            return error.code().name
        return response.id, np.frombuffer(response.raw_output_contents[0], np.int32)

    async def during(self, work, models: list[str], clients: int, pause: float = 0.0):
        """The result of `work`, done while this many closed-loop clients ask each model over each protocol."""
        task = asyncio.ensure_future(work)

        async def client(model: str, protocol: str) -> None:
            while not task.done():
                await self.ask(model, protocol, random.choice([2, 2, 2, 256]))
                await asyncio.sleep(pause)

        await asyncio.gather(*[client(m, p) for m in models for p in ("http", "grpc") for _ in range(clients)])
        return await task

    async def swap(self, model: str, version: int) -> None:
        write_adder(self.server.repository, model, version, None, version)
        await asyncio.to_thread(self.server.json, f"/v2/repository/models/{model}/load", {})
        shutil.rmtree(self.server.repository / model / str(version - 1))

    async def hang_up_mid_body(self) -> None:
        _, writer = await asyncio.open_connection(*self.server.http.split(":"))
        writer.write(b"POST /v2/models/probe/infer HTTP/1.1\r\nContent-Length: 99999\r\n\r\n" + bytes(50_000))
        writer.close()

    def memory_mib(self) -> float:
        process = psutil.Process(self.server.process.pid)
        return sum(each.memory_info().rss for each in [process, *process.children()]) / 2**20

    async def close(self) -> None:
        await self._session.close()


async def swaps(load: Load) -> bool:
    async def work() -> None:
        for version in range(2, 2 + SWAPS):
            await load.swap("adder", version)

    await load.during(work(), ["adder", "ensemble"], clients=8)
    print(f"{SWAPS} swaps; version {load.server.statistics('adder')['version']} now serves")
    return set(load.outcomes) == {"right"}


async def kills(load: Load) -> bool:
    async def work() -> None:
        for _ in range(KILLS):
            answer = await asyncio.to_thread(load.server.call, "/v2/models/probe/generate", {"x": 1})
            os.kill(json.loads(answer[1])["run"][2], signal.SIGKILL)
            for protocol in ["http", "grpc"] * 10:
                await load.ask("probe", protocol, patience=random.uniform(0, 0.003))
                await load.hang_up_mid_body()
            await asyncio.sleep(1)

    await load.during(work(), ["probe"], clients=4, pause=0.002)
    failed = load.outcomes["500"] + load.outcomes["INTERNAL"]
    print(f"{KILLS} instances killed, which failed {failed} requests; {20 * KILLS} bodies cut short")
    expected = {"right", "500", "INTERNAL", "hung up"}
    return set(load.outcomes) <= expected and failed <= KILLS * 8 and await load.ask("probe", "http") == "right"


async def overload(load: Load) -> bool:
    """The gRPC clients never give up, so their requests fill the queue to its limit. The HTTP ones wait a second."""
    rate, started = 10 * SLOW_CAPACITY, time.monotonic()
    memory, neighbour, requests = [load.memory_mib()], [], []
    for number in range(rate * OVERLOAD_SECONDS):
        if (early := started + number / rate - time.monotonic()) > 0:
            await asyncio.sleep(early)
        request = load.ask("slow", "grpc", 10_000) if number % 5 else load.ask("slow", "http", patience=1)
        requests.append(asyncio.create_task(request))
        if number % rate == 0:
            memory.append(load.memory_mib())
            neighbour.append(asyncio.create_task(load.ask("adder", "http", patience=5)))
    offered = len(requests) / (time.monotonic() - started)
    answered = (await asyncio.gather(*neighbour)).count("right")
    abandoned = sum(request.cancel() for request in requests)
    stopped = time.monotonic()
    while (last := await load.ask("slow", "http", patience=60)) == "503":
        await asyncio.sleep(0.1)
    print(
        f"{offered:.0f}/s offered to a model that manages {SLOW_CAPACITY}/s; memory {memory[0]:.0f} MiB, at most "
        f"{max(memory):.0f}; another model answered {answered} of {len(neighbour)}; the overloaded one answered "
        f"{time.monotonic() - stopped:.1f} s after its {abandoned} waiting clients left"
    )
    return offered >= 0.95 * rate and last == "right" and answered == len(neighbour) and "WRONG" not in load.outcomes


async def soak(load: Load) -> bool:
    async def work() -> list[float]:
        memory, versions, started = [], itertools.count(2), time.monotonic()
        for minute in range(1, SOAK_MINUTES + 1):
            while time.monotonic() < started + 60 * minute:
                await load.swap("adder", next(versions))
                await load.hang_up_mid_body()
                await asyncio.gather(*[load.ask("slow", protocol, patience=0.01) for protocol in ("http", "grpc")])
                await asyncio.to_thread(load.server.metric, "nv_inference_count")
                await asyncio.sleep(3)
            memory.append(load.memory_mib())
        return memory

    memory = await load.during(work(), ["adder", "ensemble", "probe"], clients=2, pause=0.04)
    print("MiB at the end of each minute:", " ".join(f"{size:.1f}" for size in memory))
    return set(load.outcomes) <= {"right", "hung up"} and memory[-1] < memory[1] * 1.02


async def run(name: str, server: RunningServer) -> bool:
    load = Load(server)
    try:
        passed = await TRIALS[name](load) and "Traceback" not in server.log()
    finally:
        await load.close()
    print(f"{name}: {'passed' if passed else 'FAILED'} {dict(load.outcomes)}", flush=True)
    return passed


def trial(name: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        repository = Path(scratch)
        write_adder(repository, "adder", 1)
        write_probe(repository, "probe", "dynamic_batching {} instance_group { count: 2 }")
        write_ensemble(repository, "ensemble", [("adder", "x", "a"), ("probe", "a", "y")])
        write_python_model(repository / "slow", _SLOW)
        (repository / "slow/config.pbtxt").write_text(f'backend: "python" {ADDER_CONFIG} dynamic_batching {{}}')
        with running_server(
            repository, "--model-control-mode=explicit", "--load-model=*", "--max-queued-size=256MiB"
        ) as server:
            return asyncio.run(run(name, server))


TRIALS = {"swaps": swaps, "kills": kills, "overload": overload, "soak": soak}

if __name__ == "__main__":
    random.seed(0)
    results = [trial(name) for name in sys.argv[1:] or TRIALS]
    sys.exit(not all(results))
