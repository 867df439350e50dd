"""The messages for a JAX that does not fit the machine's accelerator, on machines that are made up."""

import pytest

from tpullm import Engine
from tpullm.base import installation
from tpullm.base.installation import installation_problems
from tpullm.executor import devices


def plugin(major, version="0.9.2"):
    return {f"jax-cuda{major}-plugin": version, f"jax-cuda{major}-pjrt": version}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(device_file, packages, driver=None):
        (tmp_path / device_file).touch()
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(installation, "_DEVICE_FILES", tmp_path)
        monkeypatch.setattr(installation, "_version", {"jax": "0.9.2", "jaxlib": "0.9.2", **packages}.get)
        monkeypatch.setattr(installation, "_driver_cuda_major", lambda: driver)

    return make


WITHOUT_12 = "`pip uninstall -y jax-cuda12-plugin jax-cuda12-pjrt && pip install 'jax[cuda13]==0.9.2'`"


@pytest.mark.parametrize(
    ("device_file", "packages", "driver", "cause", "command"),
    [
        ("accel0", {"libtpu": "0.0.21"}, None, "libtpu 0.0.21 is older", "`pip install 'jax[tpu]==0.9.2'`"),
        ("nvidiactl", {}, 13, "installed without CUDA", "`pip install 'jax[cuda13]==0.9.2'`"),
        ("nvidiactl", plugin(12, "0.7.2"), 12, "is version 0.7.2", "`pip install 'jax[cuda12]==0.9.2'`"),
        ("nvidiactl", plugin(12, "0.7.2"), 13, "is version 0.7.2", WITHOUT_12),
        ("nvidiactl", plugin(12, "0.7.2") | plugin(13), 13, "both CUDA 12 and CUDA 13", WITHOUT_12),
        (
            "dxg",
            plugin(13),
            12,
            "runs CUDA 12 at most",
            "jax-cuda13-pjrt && pip install 'jax[cuda12]==0.9.2'",
        ),
        ("nvidiactl", {}, 11, "runs CUDA 11", "driver 580"),
    ],
)
def test_each_problem_has_one_message(machine, device_file, packages, driver, cause, command):
    machine(device_file, packages, driver)
    (message,) = installation_problems(None)
    assert cause in message and command in message
    assert installation_problems("cpu") == []


@pytest.mark.parametrize(
    ("device_file", "packages", "driver"),
    [
        ("null", {"libtpu": "0.0.21"} | plugin(12, "0.7.2"), 13),
        ("accel0", {"libtpu": "1.0"}, None),
        ("nvidiactl", plugin(12), 13),
        ("nvidiactl", plugin(13, "0.9.2.dev1"), 13),
        ("dxg", {}, None),
    ],
)
def test_nothing_is_said_of_what_works_or_is_not_used(machine, device_file, packages, driver):
    machine(device_file, packages, driver)
    assert installation_problems(None) == []


def test_the_first_engine_warns(tiny_llama, monkeypatch):
    monkeypatch.setattr(devices, "installation_problems", lambda platforms: [f"Not for {platforms}."])
    devices.warn_of_installation.cache_clear()
    with pytest.warns(RuntimeWarning, match="Not for cpu") as caught:
        Engine(tiny_llama), Engine(tiny_llama)
    assert len(caught) == 1
