"""An HTTP server with OpenAI's API."""

import asyncio
import contextlib
import gc
import hmac
import ipaddress
import json
import socket
import sys
import time
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

import pydantic
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from .._library import ERROR_ARGUMENT, Error
from ._answer import Answer
from ._llm import LLM
from ._metrics import Metrics
from ._protocol import ChatRequest, Choice, CompletionRequest, Json, Request
from ._requests import Delta, RequestOutput
from ._worker import Job, News

_CLIENT_LEFT = 499
# For all streams together. A chunk costs many times what a token does, on the thread that must also
# admit new requests, so a busy server sends several tokens in each.
_CHUNKS_A_SECOND = 3000
# Such a request is prepared at once. By way of a thread it would wait for all that came with it.
_BRIEF_BODY = 4096
_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class RefusalError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        kind = _KINDS.get(status, "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _as_refusal(failure: BaseException) -> RefusalError:
    if isinstance(failure, RefusalError):
        return failure
    if isinstance(failure, HTTPException):
        return RefusalError(failure.status_code, failure.detail)
    if isinstance(failure, ClientDisconnect):
        return RefusalError(_CLIENT_LEFT, "the client has left")
    if isinstance(failure, pydantic.ValidationError):
        first = failure.errors()[0]
        problem = "it is not supported" if first["type"] == "extra_forbidden" else first["msg"]
        place = ".".join(map(str, first["loc"]))
        param = str(first["loc"][0]) if place else None
        return RefusalError(400, f"{place or 'the body'}: {problem}", param=param)
    if isinstance(failure, Error):
        return RefusalError(400 if failure.code == ERROR_ARGUMENT else 500, str(failure))
    return RefusalError(500, "the server failed; its log says why")


def _json(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


def _is_local(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False


def _join(whole: Delta, part: Delta) -> None:
    whole.text += part.text
    whole.token_ids += part.token_ids
    whole.logprobs += part.logprobs
    whole.prompt_logprobs += part.prompt_logprobs
    whole.finish_reason = part.finish_reason


class Exchange:
    """One accepted request and its reply."""

    def __init__(self, request: Request, prompts: list[RequestOutput], server: "Server") -> None:
        self._request, self._prompts, self._server = request, prompts, server
        self._envelope = request.envelope(server.name)
        self._left = request.answer_count
        self._choices: dict[int, Choice] = {}
        self._unsent: dict[int, Delta] = {}
        self._failure: BaseException | None = None
        self._has_news = asyncio.Event()
        self._is_resting = False  # then only the end is news
        self._generated, self._cached = 0, [0] * len(prompts)

    def hear(self, item: Delta | BaseException) -> None:
        """Deltas are joined until they can be sent."""
        if isinstance(item, BaseException):
            self._failure = self._failure or item
        else:
            index = item.prompt_index * (self._request.n or 1) + item.index
            if self._unsent.setdefault(index, item) is not item:
                _join(self._unsent[index], item)
            self._left -= item.finish_reason is not None
            self._generated += len(item.token_ids)
            if item.index == 0:
                self._cached[item.prompt_index] = item.num_cached_tokens
        if not self._is_resting or not self._left or self._failure:
            self._has_news.set()

    def _end_rest(self) -> None:
        self._is_resting = False
        if self._unsent:
            self._has_news.set()

    async def _wait(self) -> None:
        await self._has_news.wait()
        self._has_news.clear()
        if self._failure:
            raise self._failure

    async def begin(self) -> None:
        while not self._generated:
            await self._wait()

    def _start_choice(self, prompt: RequestOutput) -> Choice:
        if not getattr(self._request, "echo", False):
            return Choice("", "")
        decode, tokens = self._server.llm.text.decode, prompt.prompt_token_ids
        return Choice(prompt.prompt or decode(tokens), decode(tokens[:1]))

    def _take_choices(self) -> list[Json]:
        choices = []
        for index in sorted(i for i, delta in self._unsent.items() if delta.token_ids):
            delta = self._unsent.pop(index)
            if self._request.only_echoes:
                delta.text, delta.logprobs, delta.finish_reason = "", [], "length"
            if index not in self._choices:
                self._choices[index] = self._start_choice(self._prompts[delta.prompt_index])
            choice = self._request.choice(delta, self._choices[index])
            self._choices[index].has_begun = True
            choices.append({"index": index, **choice, "finish_reason": delta.finish_reason})
        return choices

    def _usage(self) -> Json:
        prompt = sum(len(prompt.prompt_token_ids) for prompt in self._prompts)
        generated = 0 if self._request.only_echoes else self._generated
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached)},
        }

    async def whole(self) -> Json:
        self._is_resting = True
        while self._left:
            await self._wait()
        return {**self._envelope, "choices": self._take_choices(), "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[Json]:
        while True:
            is_last = not self._left
            for choice in self._take_choices():
                yield {**self._envelope, "choices": [choice]}
            if is_last:
                break
            if not self._is_resting:
                self._is_resting = True
                asyncio.get_running_loop().call_later(self._server.pause, self._end_rest)
            await self._wait()
        options = self._request.stream_options
        if options and options.include_usage:
            yield {**self._envelope, "choices": [], "usage": self._usage()}


class Server:
    """With no key, it answers only pages and names of this machine, unless it `is_open`."""

    def __init__(
        self, llm: LLM, name: str, key: str | None, is_open: bool, max_queue: int, max_body: int
    ) -> None:
        self.llm, self.name, self._key, self._is_open = llm, name, key, is_open
        self._max_queue, self._max_body, self._in_flight = max_queue, max_body, 0
        self._metrics, self._started = Metrics(llm), int(time.time())
        self._exchanges: dict[Job, Exchange] = {}
        self.app = Starlette(
            routes=[
                Route("/v1/chat/completions", _Endpoint(self, ChatRequest), methods=["POST"]),
                Route("/v1/completions", _Endpoint(self, CompletionRequest), methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._models),
                Route("/health", self._health),
                Route("/metrics", self._report),
            ],
            exception_handlers=dict.fromkeys(
                (
                    RefusalError,
                    HTTPException,
                    ClientDisconnect,
                    pydantic.ValidationError,
                    Error,
                    500,
                ),
                self._refuse,
            ),
        )

    @property
    def pause(self) -> float:
        """The least time between a stream's chunks."""
        return self._in_flight / _CHUNKS_A_SECOND

    async def _refuse(self, _http: HttpRequest, failure: Exception) -> Response:
        refusal = _as_refusal(failure)
        self._metrics.requests.labels(refusal.status).inc()
        return _json(refusal.body, refusal.status)

    def _authorize(self, http: HttpRequest) -> None:
        if self._key:
            scheme, _, given = http.headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.strip().encode("latin-1"), self._key.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise RefusalError(401, "the API key is missing or wrong", "invalid_api_key")
        elif not self._is_open:
            # A page in the user's browser can reach loopback too.
            host, origin = http.headers.get("host", "localhost"), http.headers.get("origin")
            if not all(map(_is_local, (f"//{host}", origin or "//localhost"))):
                raise RefusalError(403, "to serve other sites, give --api-key or --no-api-key")

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f'there is no model "{name}"; this server has "{self.name}"'
            raise RefusalError(404, message, "model_not_found", "model")

    async def _health(self, _http: HttpRequest) -> Response:
        return _json({"status": "ok"})

    async def _report(self, http: HttpRequest) -> Response:
        self._authorize(http)
        return Response(self._metrics.text(), media_type="text/plain; version=0.0.4")

    async def _models(self, http: HttpRequest) -> Response:
        self._authorize(http)
        self._check_model(http.path_params.get("name"))
        model = {"id": self.name, "object": "model", "created": self._started}
        model.update(owned_by="tensorkiln", max_model_len=self.llm.max_model_len)
        return _json(model if http.path_params else {"object": "list", "data": [model]})

    async def _body(self, http: HttpRequest) -> bytearray:
        body, too_large = bytearray(), RefusalError(413, f"the body is over {self._max_body} bytes")
        if int(http.headers.get("content-length", 0)) > self._max_body:
            raise too_large
        async for part in http.stream():
            body += part
            if len(body) > self._max_body:
                raise too_large
        return body

    def _prepare(self, request: Request) -> tuple[list[RequestOutput], list[Answer]]:
        prompts, answers = self.llm._prepare(*request.prepare(self.llm))
        length, limit = max(len(answer.prompt) for answer in answers), self.llm.max_model_len
        if length >= limit:
            message = (
                f"the prompt has {length} tokens, but the context holds {limit} with the answer"
            )
            raise RefusalError(400, message, "context_length_exceeded")
        return prompts, answers

    def _deliver(self, news: News) -> None:
        self._loop.call_soon_threadsafe(self._route, news)

    def _route(self, news: News) -> None:
        for job, item in news:
            if exchange := self._exchanges.get(job):
                exchange.hear(item)

    async def answer(self, kind: type[Request], http: HttpRequest, send: Send) -> None:
        start, self._loop = time.monotonic(), asyncio.get_running_loop()
        self._authorize(http)
        body = await self._body(http)
        request = kind.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
        self._check_model(request.model)
        count = request.answer_count
        if count > self._max_queue:
            raise RefusalError(400, f"it asks for {count} answers; the most is {self._max_queue}")
        if self._in_flight + count > self._max_queue:
            raise RefusalError(429, "the queue is full; try again later", "rate_limit_exceeded")
        with contextlib.ExitStack() as undo:
            self._in_flight += count
            undo.callback(lambda: setattr(self, "_in_flight", self._in_flight - count))
            if len(body) <= _BRIEF_BODY and count == 1 and not request.has_grammar:
                prompts, answers = self._prepare(request)
            else:
                prompts, answers = await asyncio.to_thread(self._prepare, request)
            job = self.llm._submit(answers, self._deliver)
            undo.callback(self.llm._worker.cancel, job)
            exchange = self._exchanges[job] = Exchange(request, prompts, self)
            undo.callback(self._exchanges.pop, job)
            undo.callback(asyncio.create_task(_watch(http.receive, exchange)).cancel)
            await exchange.begin()
            self._metrics.first_token.observe(time.monotonic() - start)
            if request.stream:
                status = await _stream(exchange, send)
            else:
                status = 200
                await _json(await exchange.whole())(http.scope, http.receive, send)
            self._metrics.requests.labels(status).inc()
            self._metrics.duration.observe(time.monotonic() - start)


class _Endpoint:
    """Plain ASGI, so that the request lasts for as long as its reply is being sent."""

    def __init__(self, server: Server, kind: type[Request]) -> None:
        self._server, self._kind = server, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._server.answer(self._kind, HttpRequest(scope, receive), send)


async def _watch(receive: Receive, exchange: Exchange) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    exchange.hear(ClientDisconnect())


async def _stream(exchange: Exchange, send: Send) -> int:
    async def event(data: str, is_last: bool = False) -> None:
        body = f"data: {data}\n\n".encode()
        await send({"type": "http.response.body", "body": body, "more_body": not is_last})

    headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    status = 200
    with contextlib.suppress(OSError):
        try:
            async for chunk in exchange.chunks():
                await event(json.dumps(chunk))
        except (Error, ClientDisconnect) as failure:
            refusal = _as_refusal(failure)
            status = refusal.status
            await event(json.dumps(refusal.body))
        await event("[DONE]", is_last=True)
    return status


def reserve(host: str, port: int) -> socket.socket:
    """Binds the port, so that a clash is found before the model is built."""
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, OverflowError) as failure:
        raise Error(f"cannot listen on {host} port {port}: {failure}") from None


def run(server: Server, listener: socket.socket) -> None:
    # A step makes thousands of objects that die young. By default each step would set off several
    # collections, which take a third of the process's time.
    gc.set_threshold(50_000)
    # The model's thread needs the GIL between steps, and the usual wait for it is longer than one.
    sys.setswitchinterval(0.0005)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    options: dict[str, Any] = {"log_level": "warning", "timeout_graceful_shutdown": 10}
    uvicorn.Server(uvicorn.Config(server.app, lifespan="off", **options)).run([listener])
