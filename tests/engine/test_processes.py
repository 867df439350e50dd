"""What engines do to their process: forked children, and memory that is given back."""

import ctypes
import multiprocessing
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import psutil
import pytest

from tests.helpers import greedy, tokens
from tests.tiny_models import write_tiny_llama
from tpullm import Engine, TpullmError, load_extra
from tpullm.testing import toy_engine

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def in_forked_child(call):
    """Return what `call` returns there, or the message of its TpullmError."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def child():
        try:
            sender.send(call())
        except TpullmError as error:
            sender.send(str(error))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    try:
        assert receiver.poll(60), "the child hangs"
        return receiver.recv()
    finally:
        process.kill()
        process.join()


def test_a_child_may_not_use_what_needs_its_parents_jax(tiny_llama):
    engine = Engine(tiny_llama)
    expected, model, params = tokens(engine, [5, 6], greedy()), engine.model, engine.params
    pieces = engine.stream([5, 6], greedy())
    for call in [
        lambda: engine.generate([5]),
        engine.step,
        lambda: engine.params,
        lambda: engine.model,
        lambda: next(pieces),
        lambda: Engine(tiny_llama),
        lambda: Engine.from_module(lambda loader: None),
        lambda: load_extra(tiny_llama),
        lambda: model.logprobs(params, [[5, 6]], [[1, 1]]),
        lambda: model.apply(params, [[5, 6]]),
        lambda: model.unembed(params, [0.0] * 40),
        lambda: model.init_lora(2),
    ]:
        assert 'get_context("spawn")' in in_forked_child(call)
    assert in_forked_child(lambda: engine.tokenizer.encode("a b")) == engine.tokenizer.encode("a b")
    assert tokens(engine, [5, 6], greedy()) == expected


def test_the_toy_goes_on_in_a_child_unless_it_records_to_a_file(tmp_path):
    engine, recording = toy_engine(), toy_engine(record=tmp_path / "trace.jsonl")
    expected = tokens(engine, [1], greedy())
    assert in_forked_child(lambda: tokens(engine, [1], greedy())) == expected
    assert in_forked_child(lambda: tokens(toy_engine(), [1], greedy())) == expected
    assert "write over the parent's trace" in in_forked_child(recording.step)


def test_a_child_may_not_use_an_engine_that_another_thread_was_in():
    engine, in_step, forked = toy_engine(), threading.Event(), threading.Event()

    def wait_for_fork(ids, logits):
        in_step.set()
        forked.wait()
        return logits

    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(engine.generate, [1], greedy(logits_processors=[wait_for_fork]))
        in_step.wait()
        try:
            assert "another thread was in the middle of a call" in in_forked_child(engine.stats)
        finally:
            forked.set()
        assert call.result()[0].finished


FORK_THEN_IMPORT = """
import os, sys, jax
if sys.argv[2] == "parent":
    jax.devices()
if os.fork():
    os.wait()
else:
    jax.devices()
    import tpullm
    try:
        print(tpullm.Engine(sys.argv[1]).generate([5])[0].finished, flush=True)
    except tpullm.TpullmError as error:
        print(error, flush=True)
    os._exit(0)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("starts_jax", "shown"), [("parent", "spawn"), ("child", "True")])
def test_tpullm_may_be_imported_after_the_fork(tiny_llama, starts_jax, shown):
    command = [sys.executable, "-c", FORK_THEN_IMPORT, tiny_llama, starts_jax]
    assert shown in subprocess.check_output(command, text=True, timeout=120)


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that keeps freed memory")
@pytest.mark.parametrize("ending", ["close", "drop"])
def test_malloc_trim_finds_nothing_of_an_engine_that_has_gone(tmp_path, ending):
    folder, process = write_tiny_llama(tmp_path, num_hidden_layers=8), psutil.Process()
    for _ in range(3):
        engine = Engine(folder, kernels="xla", num_blocks=6000)
        jax.block_until_ready(jax.live_arrays())  # XLA fills the pool with zeros: 8 arrays of 12 MiB
        if ending == "close":
            engine.close()
    if ending == "drop":
        del engine
    before = process.memory_info().rss
    ctypes.CDLL(None).malloc_trim(0)
    assert before - process.memory_info().rss < 16 << 20
