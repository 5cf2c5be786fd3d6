"""The thread that owns a kiln_generator. Any thread may hand it jobs."""

import ctypes
import functools
import os
import queue
import threading
from collections import defaultdict
from collections.abc import Callable

from .._library import Error, Handle, library
from ._answer import Answer
from ._requests import Delta
from ._structs import STATUS_FIELDS, CStatus, CTokenEvent

News = list[tuple["Job", Delta | BaseException]]


class Job:
    """Answers that are accepted, cancelled and failed together.

    `deliver` is called on the worker's thread, once a step for all the jobs that share it.
    """

    def __init__(self, answers: list[Answer], deliver: Callable[[News], object]) -> None:
        self.answers, self.deliver = answers, deliver
        self.requests: list[int] = []


class Worker:
    def __init__(self, generator: Handle) -> None:
        self._generator: Handle | None = generator
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._active: dict[int, tuple[Job, Answer]] = {}
        self._process, self._is_closed, self._closing = os.getpid(), False, threading.Lock()
        self._read_status()
        self._thread = threading.Thread(target=self._work, name="kiln-generator", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        if os.getpid() != self._process:
            raise Error("an LLM does not survive a fork; make it in the process that uses it")
        with self._closing:
            if self._is_closed:
                raise Error("this LLM has been closed")
            self._orders.put(functools.partial(self._accept, job))

    def cancel(self, job: Job) -> None:
        self._orders.put(functools.partial(self._drop, job))

    def close(self) -> None:
        with self._closing:
            self._is_closed = True
            self._orders.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _read_status(self) -> None:
        values = CStatus.from_address(library.kiln_generator_query(self._generator))
        self.status: dict[str, int] = dict(zip(STATUS_FIELDS, values, strict=True))

    def _accept(self, job: Job) -> None:
        request = ctypes.c_uint64()
        try:
            for answer in job.answers:
                library.kiln_generator_submit(
                    *(self._generator, answer.prompt.ctypes.data, len(answer.prompt)),
                    *(ctypes.byref(answer.sampling), request),
                )
                job.requests.append(request.value)
                self._active[request.value] = job, answer
        except Error as failure:
            self._drop(job)
            self._deliver([(job, failure)])

    def _end(self, request: int) -> None:
        if self._active.pop(request, None):
            library.kiln_generator_cancel(self._generator, request)

    def _drop(self, job: Job) -> None:
        for request in job.requests:
            self._end(request)

    def _fail_all(self, failure: BaseException) -> News:
        jobs = {job for job, _ in self._active.values()}
        for job in jobs:
            self._drop(job)
        return [(job, failure) for job in jobs]

    def _step(self) -> News:
        events, count = ctypes.POINTER(CTokenEvent)(), ctypes.c_size_t()
        try:
            library.kiln_generator_step(self._generator, ctypes.byref(events), count)
        except Error as failure:
            return self._fail_all(failure)
        news: News = []
        deltas: dict[int, Delta] = {}
        for event in events[: count.value]:
            request = event.request
            if request not in self._active:
                continue
            job, answer = self._active[request]
            if (delta := deltas.get(request)) is None:
                delta = deltas[request] = Delta(*answer.place)
                news.append((job, delta))
            try:
                answer.take(event, delta)
            except Exception as failure:
                self._drop(job)
                news.append((job, failure))
            if delta.finish_reason:
                self._end(request)
        return news

    def _deliver(self, news: News) -> None:
        self._read_status()
        shares: dict[Callable[[News], object], News] = defaultdict(list)
        for item in news:
            shares[item[0].deliver].append(item)
        for deliver, share in shares.items():
            try:
                deliver(share)
            except Exception:  # its listener has gone, as when an event loop is closed
                for job, _ in share:
                    self._drop(job)

    def _work(self) -> None:
        while True:
            if self._active and self._orders.empty():
                self._deliver(self._step())
            elif order := self._orders.get():
                order()
                self._read_status()
            else:
                self._deliver(self._fail_all(Error("this LLM has been closed")))
                self._generator = None
                return
