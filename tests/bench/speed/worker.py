"""An object in a process of its own, so that several can compile at once."""

import ctypes
import multiprocessing
import pkgutil
import traceback
from concurrent.futures import ThreadPoolExecutor


def _serve(pipe, name, arguments):
    def answer(function, arguments):
        try:
            pipe.send((function(*arguments), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))

    # Our libraries need the environment's copy, and torch would load the system's.
    ctypes.CDLL("libstdc++.so.6")
    made = []
    answer(lambda: made.append(pkgutil.resolve_name(name)(*arguments)), ())
    # torch keeps cuDNN's choices for each thread. A new one tunes afresh, on a card that is quiet.
    with ThreadPoolExecutor(1) as thread:
        while made:
            try:
                method, arguments = pipe.recv()
            except EOFError:
                return
            thread.submit(answer, getattr(made[0], method), arguments).result()


class Worker:
    """Makes "module:Class" from the arguments. Its methods are then called as this object's."""

    def __init__(self, name, *arguments):
        context = multiprocessing.get_context("spawn")
        self._pipe, other = context.Pipe()
        self._process = context.Process(target=_serve, args=(other, name, arguments))
        self._process.start()
        other.close()

    def wait_until_ready(self, seconds):
        if not self._pipe.poll(seconds):
            raise TimeoutError("it was not ready in time")
        self._receive()

    def close(self):
        self._process.kill()
        self._process.join()

    def __getattr__(self, method):
        def call(*arguments):
            self._pipe.send((method, arguments))
            return self._receive()

        return call

    def _receive(self):
        value, error = self._pipe.recv()
        if error:
            raise RuntimeError(error)
        return value
