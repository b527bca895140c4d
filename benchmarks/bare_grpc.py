"""The least that a `grpc.aio` server can do for `tiny`: parse each request, and send a constant answer.

It runs no model, so it shows what grpcio alone allows. Usage: python -m benchmarks.bare_grpc PORT
"""

import sys

import grpc
import uvloop
from tritonclient.grpc import service_pb2, service_pb2_grpc

from sample_repos.dense import LAYER_WIDTHS

_WIDTH = LAYER_WIDTHS["tiny"][-1]


class Bare(service_pb2_grpc.GRPCInferenceServiceServicer):
    async def ServerMetadata(self, request, context):
        return service_pb2.ServerMetadataResponse(name="bare")

    async def ModelMetadata(self, request, context):
        x, y = ({"name": name, "datatype": "FP32", "shape": [-1, _WIDTH]} for name in "xy")
        return service_pb2.ModelMetadataResponse(name="tiny", versions=["1"], inputs=[x], outputs=[y])

    async def ModelConfig(self, request, context):
        return service_pb2.ModelConfigResponse(config={"name": "tiny", "max_batch_size": 32})

    async def ModelInfer(self, request, context):
        response = service_pb2.ModelInferResponse(model_name="tiny", model_version="1", id=request.id)
        response.outputs.add(name="y", datatype="FP32", shape=[1, _WIDTH])
        response.raw_output_contents.append(bytes(4 * _WIDTH))
        return response


async def serve(port: int) -> None:
    server = grpc.aio.server()
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Bare(), server)
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    print("listening", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
