"""Mamba-2, short convolutions and Kimi's delta rule at their published sizes, on described accelerators."""

import json

import pytest

from tests.models.published import PUBLISHED
from tests.tools.compile.test_gpus import no_persistent_cache  # noqa: F401
from tpullm.tools.compile import job

THOROUGH = pytest.mark.thorough
MODELS = {
    "granite": PUBLISHED["Granite-4.0-H-350M"]
    | {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "nemotron": PUBLISHED["Nemotron-3-Nano"] | {"hybrid_override_pattern": "M*E", "n_routed_experts": 16},
    "lfm2": PUBLISHED["LFM2-350M"] | {"num_hidden_layers": 3},
    "kimi": PUBLISHED["Kimi-Linear-48B"] | {"num_hidden_layers": 4, "first_k_dense_replace": 4},
}


def report_of(model, kind, device, folder):
    (folder / "config.json").write_text(json.dumps(MODELS[model]))
    return job.run(kind, device, str(folder), {"max_model_len": 2048, "max_num_batched_tokens": 128})


@pytest.mark.tpu_lowering
@THOROUGH
@pytest.mark.parametrize("model", MODELS)
def test_a_step_lowers_for_four_tpus(model, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "wants_compiler", lambda: False)
    report = report_of(model, "tpu", "v6e:2x2", tmp_path)
    assert report.kernels.startswith("pallas")
    assert {c.operation for c in report.collectives if c.program.startswith("forward")} == {"all-reduce"}


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    "model", [pytest.param(name, marks=[THOROUGH] * (name != "granite")) for name in MODELS]
)
def test_a_step_on_a_gpu_updates_its_states_in_place(model, tmp_path):
    report = report_of(model, "gpu", "h100", tmp_path)
    print(report)
    assert report.kernels.startswith("cuda") and report.decode.pool_copies == 0
    assert report.scratch_bytes < 2**30
