"""`ModelStreamInfer`: many requests and their responses on one call."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from typing import Any

from tritonclient.grpc import service_pb2

from embedded_server.errors import ErrorStatus, ServerError
from embedded_server.frontends.grpc.infer import Inference, ParsedRequest, is_large, parse_request, parse_whole
from embedded_server.frontends.service import Service
from embedded_server.messages import Request, Response
from embedded_server.scheduling.ordering import ResponseOrder


class InferenceStream:
    """As in Triton, responses keep the order of their requests, but for those of decoupled models.

    An error is a message like any other, unless `errors_end_call`.
    """

    def __init__(self, service: Service, errors_end_call: bool) -> None:
        self._service = service
        self._errors_end_call = errors_end_call
        self._order = ResponseOrder()
        self._unanswered: set[Request] = set()
        self._outbox: asyncio.Queue[bytes | ServerError | None] = asyncio.Queue()
        self._outbox_bytes = 0
        self._reading = True
        self._ended = False

    async def run(self, messages: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
        """Yield the serialized responses. Closing this generator cancels the requests that are still unanswered."""
        reader = asyncio.create_task(self._read(messages))
        try:
            while (item := await self._outbox.get()) is not None:
                if isinstance(item, ServerError):
                    raise item
                self._outbox_bytes -= len(item)
                yield item
        finally:
            reader.cancel()
            self.end()

    async def _read(self, messages: AsyncIterator[bytes]) -> None:
        try:
            async for data in messages:
                if self._ended:
                    break
                self._submit(
                    await self._service.reader.read(parse_whole, data) if is_large(data) else parse_request(data)
                )
        except Exception as error:
            self.end(ServerError.wrap(error))
        self._reading = False
        self._end_if_done()

    def _submit(self, parsed: ParsedRequest) -> None:
        try:
            inference = Inference(self._service, parsed)
        except ServerError as error:
            self._order.reserve(partial(self._send_error, parsed.id))(Response(error=error))
            return
        request = inference.request
        respond = partial(self._respond, inference, request)
        request.respond = respond if inference.model.decoupled else self._order.reserve(respond)
        self._unanswered.add(request)
        try:
            inference.model.submit(request)
        except ServerError as error:
            request.fail(error)

    def _respond(self, inference: Inference, request: Request, response: Response) -> None:
        if response.error is not None:
            self._send_error(request.id, response)
        elif not response.is_empty or inference.wants_empty_final or not inference.model.decoupled:
            try:
                message = service_pb2.ModelStreamInferResponse()
                written = inference.write(response, {"triton_final_response": response.final})
                message.infer_response.ParseFromString(written)
                self._send(message)
            except Exception as error:
                self._send_error(request.id, Response(error=ServerError.wrap(error), final=response.final))
        if response.final:
            self._unanswered.discard(request)
            self._end_if_done()

    def _send_error(self, request_id: str, response: Response) -> None:
        if self._errors_end_call:
            self.end(response.error)
            return
        failed = {"id": request_id, "parameters": {"triton_final_response": {"bool_param": response.final}}}
        self._send(service_pb2.ModelStreamInferResponse(error_message=str(response.error), infer_response=failed))

    def _send(self, message: Any) -> None:
        if self._ended:
            return
        data = message.SerializeToString()
        limit = self._service.limits.queued_bytes
        if self._outbox_bytes > limit:
            self.end(ServerError(ErrorStatus.UNAVAILABLE, f"over {limit} bytes of this stream's responses are unread"))
            return
        self._outbox_bytes += len(data)
        self._outbox.put_nowait(data)

    def _end_if_done(self) -> None:
        if not self._reading and not self._unanswered:
            self.end()

    def end(self, error: ServerError | None = None) -> None:
        """Send nothing beyond what is already waiting, and cancel the requests that are still unanswered."""
        if not self._ended:
            self._ended = True
            self._outbox.put_nowait(error)
            while self._unanswered:
                self._unanswered.pop().cancel()
