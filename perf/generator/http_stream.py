"""Server-sent events, which both `generate_stream` and the OpenAI API answer in."""

import aiohttp
import orjson

from perf.endpoint import Endpoint
from perf.generator.generation import UNREACHABLE, Generation, Route, error_message

# Below the 5 s after which uvicorn closes an idle connection, so that no request is sent into a closing one.
_KEEP_ALIVE_S = 2.0
_MOST_ERROR_BYTES = 1 << 16


class HttpTransport:
    def __init__(self, endpoint: Endpoint, route: Route) -> None:
        self._route = route
        self._url = f"{'https' if endpoint.tls else 'http'}://{endpoint.address}{route.path}"
        tls = endpoint.tls.context() if endpoint.tls else True
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=tls, keepalive_timeout=_KEEP_ALIVE_S),
            # Compression would hold tokens back.
            headers={"Content-Type": "application/json", "Accept-Encoding": "identity", **dict(endpoint.headers)},
            timeout=aiohttp.ClientTimeout(),
        )

    async def connect(self) -> None:
        """Connections are opened as streams need them, and kept."""

    async def close(self) -> None:
        await self._session.close()

    async def stream(self, payload: bytes, generation: Generation) -> None:
        try:
            async with self._session.post(self._url, data=payload, allow_redirects=False) as response:
                if response.status != 200 or response.content_type == "application/json":
                    generation.error = _refusal(response.status, await response.content.read(_MOST_ERROR_BYTES))
                else:
                    await self._read_events(response.content, generation)
        except aiohttp.ClientConnectorError as error:
            generation.error = f"{UNREACHABLE}: {error.os_error}"
        except (aiohttp.ClientError, OSError):
            generation.error = generation.error or "the stream was cut before its end"

    async def _read_events(self, body: aiohttp.StreamReader, generation: Generation) -> None:
        rest, data, is_error = b"", [], False
        async for received in body.iter_any():
            *lines, rest = (rest + received).split(b"\n")
            for line in lines:
                field, _, value = line.rstrip(b"\r").partition(b":")
                if field in (b"data", b"error"):  # llama.cpp has sent errors in a field of their own.
                    data.append(value.strip())
                is_error |= field == b"error" or (field == b"event" and value.strip() == b"error")
                if data and not line.strip():
                    self._read_event(b"\n".join(data), is_error, generation)
                    data, is_error = [], False
        if b"".join([*data, rest.removeprefix(b"data:").strip()]) == b"[DONE]":
            generation.finished = True
        elif data or rest.strip():
            generation.error = generation.error or "the stream was cut before its end"

    def _read_event(self, data: bytes, is_error: bool, generation: Generation) -> None:
        if is_error:
            generation.error = _message(data)
        elif data == b"[DONE]":
            generation.finished = True
        elif data:
            generation.read(orjson.loads(data), self._route)


def _refusal(status: int, body: bytes) -> str:
    if status == 200 and b'"error"' not in body:
        return "the server answered in one piece, and not in a stream"
    return f"HTTP {status}: {_message(body)}"


def _message(body: bytes) -> str:
    try:
        return error_message(orjson.loads(body))
    except ValueError:
        return error_message(body.decode(errors="replace"))
