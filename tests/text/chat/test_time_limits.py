"""A limit on time is for a template or a schema, and not for a collection of the process's whole heap."""

import gc
import time
from types import SimpleNamespace

import pytest

from tests.text.chat.test_parsing_tools import read
from tests.text.chat.test_sandbox import render
from tpullm.text.chat import sandbox, tool_schemas


@pytest.fixture
def slow_collections(monkeypatch):
    """Full collections come often, and each moves the limits' clocks by a minute."""
    read({}, {})  # Whatever is made only once is made now.
    minutes, thresholds = [], gc.get_threshold()
    clocks = SimpleNamespace(
        monotonic=lambda: time.monotonic() + 60 * sum(minutes),
        thread_time=lambda: time.thread_time() + 60 * sum(minutes),
    )
    for module in (sandbox, tool_schemas):
        monkeypatch.setattr(module, "time", clocks)
    gc.freeze()
    gc.collect()  # Python now takes the heap for empty, so that any growth is worth a full collection.
    gc.callbacks.append(lambda phase, info: minutes.append(phase == "stop" and info["generation"] == 2))
    gc.set_threshold(10, 1, 1)
    yield
    gc.set_threshold(*thresholds)
    gc.callbacks.pop()
    gc.unfreeze()


def test_a_valid_call_stays_a_call(slow_collections):
    schema, arguments = {"properties": {"x": {"uniqueItems": True}, "y": {"type": "integer"}}}, {"y": 1}
    arguments["x"] = [{"a": [number]} for number in range(500)]
    assert read(schema, arguments) == arguments


def test_a_sound_template_renders(slow_collections):
    keeping = "{% for i in range(500) %}{% set ns.kept = [ns.kept] %}{% endfor %}"
    assert render("{% set ns = namespace(kept=[]) %}" + keeping + "done") == "done"
