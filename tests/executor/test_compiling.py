"""The persistent cache of programs, and what a user sees while one compiles."""

import io
import os
import sys
import threading

import jax
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from tests.helpers import greedy
from tpullm import Engine
from tpullm.base import progress
from tpullm.executor import compile_cache
from tpullm.executor.compat import COMPILATION_EVENT
from tpullm.executor.compile_cache import use_default_cache
from tpullm.executor.instruments import JaxInstruments

UNSET = {
    "jax_compilation_cache_dir": None,
    "jax_compilation_cache_max_size": -1,
    "jax_enable_compilation_cache": True,
    "jax_persistent_cache_min_compile_time_secs": 0,
}


def configure(settings):
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()
    use_default_cache.cache_clear()


@pytest.fixture
def caches(tmp_path, monkeypatch):
    """The folder of caches of a user who has set nothing."""
    before = {name: jax.config.values[name] for name in UNSET}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    configure(UNSET)
    yield tmp_path / "caches"
    configure(before)


def compile_something():
    jax.jit(lambda x: x * 1234 + 5)(1.0)


def test_an_engine_turns_the_cache_on_and_a_hit_counts_as_a_compilation(tiny_llama, caches):
    compile_something()
    Engine(tiny_llama)
    (folder,) = (caches / "tpullm").iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700 and jax.config.jax_compilation_cache_max_size > 0
    instruments, entries = JaxInstruments(), [set(folder.glob("*-cache"))]
    for _ in range(2):
        with instruments.warmup():
            compile_something()
        entries.append(set(folder.glob("*-cache")))
    assert entries[0] < entries[1] == entries[2] and instruments.num_compilations == 2


@pytest.mark.parametrize(
    "own",
    [
        {"jax_compilation_cache_dir": "mine"},
        {"jax_compilation_cache_dir": ""},
        {"jax_enable_compilation_cache": False},
    ],
)
def test_a_users_own_settings_stand(caches, own):
    configure(own)
    use_default_cache()
    assert {name: jax.config.values[name] for name in UNSET} == UNSET | own and not caches.exists()


def test_quick_programs_are_kept_only_from_the_first_step(tiny_llama, caches):
    configure({"jax_persistent_cache_min_compile_time_secs": 1.0})
    Engine(tiny_llama, max_model_len=32).generate([5, 6], greedy(1))
    compile_something()
    kept = {path.name.partition("-")[0] for path in caches.rglob("*-cache")}
    assert {"jit_forward", "jit_head"} <= kept and not any("lambda" in name for name in kept)
    assert jax.config.jax_persistent_cache_min_compile_time_secs == 1


def test_a_folder_that_cannot_be_made_is_a_warning(caches):
    caches.touch()
    with pytest.warns(RuntimeWarning, match="Set JAX_COMPILATION_CACHE_DIR"):
        use_default_cache()
    assert jax.config.jax_compilation_cache_dir is None


def test_cpus_of_two_kinds_have_a_folder_each(caches, tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "_CPU_INFO", tmp_path / "cpuinfo")
    for speed, flags in enumerate(["avx2", "avx2 avx512f", "avx2"]):
        (tmp_path / "cpuinfo").write_text(f"cpu MHz\t: {speed}\nflags\t\t: {flags}\n")
        configure(UNSET)
        use_default_cache()
    assert len(os.listdir(caches / "tpullm")) == 2


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal
        self.drawn = threading.Event()

    def write(self, text):
        self.drawn.set()
        return super().write(text)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_compilation_is_shown_while_it_runs(monkeypatch, is_terminal):
    monkeypatch.setattr(progress, "_LONG_WAIT_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", screen := Screen(is_terminal))

    def wait_in_compilation(event, value, **details):
        if event == COMPILATION_EVENT:
            screen.drawn.wait(60)

    with JaxInstruments().step(1):  # under TQDM_DISABLE=1
        compile_something()
    monkeypatch.setenv("TQDM_DISABLE", "0")
    compile_something()  # the user's own
    assert not screen.getvalue()
    jax.monitoring.register_scalar_listener(wait_in_compilation)
    try:
        with JaxInstruments().step(2):
            compile_something()
    finally:
        jax.monitoring.unregister_scalar_listener(wait_in_compilation)
    assert "Compiling <lambda>: " in screen.getvalue()
    assert ("\r" not in screen.getvalue().replace("\r\n", "")) == is_terminal, "a streamed line must stay"
