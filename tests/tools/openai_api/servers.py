"""A server on loopback, in a thread of the test's own process."""

import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2
import openai

from tpullm.tools.openai_api.app import Server
from tpullm.tools.openai_api.limits import Limits
from tpullm.tools.openai_api.serve import listen
from tpullm.tools.openai_api.service import Service


@contextmanager
def serving(engine, defaults=None, api_key=None, **limits):
    server = Server(Service(engine, "toy", defaults), api_key, Limits(**limits))
    with listen("127.0.0.1", 0, api_key) as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{port}/v1"
        try:
            with httpx2.Client(base_url=url, trust_env=False, verify=False, timeout=60) as http:
                client = openai.OpenAI(base_url=url, api_key=api_key or "-", max_retries=0, http_client=http)
                yield SimpleNamespace(port=port, url=url, http=http, client=client, uvicorn=server)
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Gate:
    """A logits processor that holds up every step after the first `free` tokens, until it is opened."""

    def __init__(self, free=0):
        self.free, self.reached, self.opened = free, threading.Event(), threading.Event()

    def __call__(self, output_ids, logits):
        if len(output_ids) >= self.free:
            self.reached.set()
            assert self.opened.wait(60)
        return logits
