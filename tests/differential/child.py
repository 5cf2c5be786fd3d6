"""A function that is called in a child process, which may crash or hang."""

import multiprocessing
import os
import signal
import traceback


class LostError(Exception):
    """The child gave no answer. `kind` is "crash" or "hang"."""

    def __init__(self, kind, detail):
        super().__init__(detail)
        self.kind = kind


def _serve(function, pipe, parents_end):
    parents_end.close()
    try:
        while True:
            pipe.send(function(*pipe.recv()))
    except (EOFError, BrokenPipeError, KeyboardInterrupt):
        os._exit(0)
    except Exception:
        traceback.print_exc()
        os._exit(1)  # an orderly exit would wait for this child's own children


class Child:
    """One child serves call after call, and a new one is forked when it is lost."""

    def __init__(self, function, seconds):
        self.function, self.seconds, self.process = function, seconds, None

    def send(self, *arguments):
        if not self.process:
            context = multiprocessing.get_context("fork")
            self.pipe, other = context.Pipe()
            self.process = context.Process(target=_serve, args=(self.function, other, self.pipe))
            self.process.start()
            other.close()
        self.pipe.send(arguments)

    def receive(self):
        if not self.pipe.poll(self.seconds):
            self.stop()
            raise LostError("hang", f"no answer in {self.seconds:g} s")
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionResetError):
            self.process.join()
            code = self.process.exitcode
            self.stop()
            cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            raise LostError("crash", cause) from None

    def __call__(self, *arguments):
        self.send(*arguments)
        return self.receive()

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.join()
            self.pipe.close()
            self.process = None
