"""What the server and a model's process say to each other.

There are two channels. On the *batch* channel the server asks and the process answers, once: `complete`, `initialize`,
`execute` and `finalize`. The instance's thread reads that answer itself, so the common case involves no other thread.
On the *event* channel either side may speak at any time:

    process -> server   response (through a sender), submit and abandon (BLS), log, call
    server -> process   reply (to submit or call), cancel

Bodies are plain tuples, which pickle several times faster than objects.
"""

from embedded_server.errors import ServerError
from embedded_server.messages import Parameters, Request, Response

SEQUENCE_START = 1
SEQUENCE_END = 2

# Request id, correlation id, flags, timeout in microseconds, parameters, requested outputs.
RequestFields = tuple[str, int | str, int, int, Parameters, tuple[str, ...]]
# Error, final, parameters, whether the model itself returned the error.
ResponseFields = tuple[ServerError | None, bool, Parameters | None, bool]


def request_fields(request: Request) -> RequestFields:
    flags = (SEQUENCE_START if request.sequence_start else 0) | (SEQUENCE_END if request.sequence_end else 0)
    return request.id, request.sequence_id, flags, request.timeout_us, request.parameters, tuple(request.outputs)


def response_fields(response: Response) -> ResponseFields:
    return response.error, response.final, response.parameters, response.is_returned
