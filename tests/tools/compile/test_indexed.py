"""Indexed attention at its published sizes, for accelerators that are only described."""

import json
import math
import re

import jax
import pytest

from tests.models.published import PUBLISHED
from tests.tools.compile.test_gpus import MODELS, no_persistent_cache  # noqa: F401
from tests.tpus import abstract_mesh, lowered_for_tpu
from tests.training.test_trainer_compiles import LENGTH, gradient_of_a_layer
from tpullm.executor.devices import mesh_of
from tpullm.tools.compile import job
from tpullm.tools.compile.topology import described_gpus

CONTEXT, TOKENS = 131_072, 256
CONFIG = PUBLISHED["DeepSeek-V3"] | {"model_type": "deepseek_v32", "num_hidden_layers": 2}
CONFIG |= {"index_topk_pattern": "FSFS"}


def report_of(kind, device, folder, **options):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    options |= {"max_model_len": CONTEXT, "max_num_batched_tokens": TOKENS}
    return job.run(kind, device, str(folder), options)


@pytest.mark.tpu_lowering
def test_a_step_lowers_for_a_tpu_with_no_scores_of_the_whole_context(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "wants_compiler", lambda: False)
    report = report_of("tpu", "v6e:2x4", tmp_path)
    assert "IndexedAttention" in report.kernels and report.scratch_bytes < 2**30
    assert report.pool_bytes == pytest.approx(report.pool_tokens * (768 + 640) * 2, rel=0.01)
    assert {c.operation for c in report.collectives if c.program.startswith("forward")} == {"all-reduce"}


@pytest.mark.gpu_compiler
@pytest.mark.thorough
@pytest.mark.parametrize("options", [{}, {"kernels": "xla", "kv_cache_dtype": "fp8"}], ids=str)
def test_a_step_on_a_gpu_updates_its_pools_in_place(tmp_path, options):
    report = report_of("gpu", "h100", tmp_path, **options)
    assert report.decode.pool_copies == 0 and report.decode.moved_bytes < report.pool_bytes / 2
    assert report.scratch_bytes < 2**30 < report.pool_bytes / 4


@pytest.mark.tpu_lowering
@pytest.mark.thorough
def test_a_gradient_lowers_for_a_tpu_with_no_scores_of_all_tokens(monkeypatch):
    monkeypatch.setitem(MODELS, "indexed", CONFIG)
    mesh = abstract_mesh("v6e", 4)
    gradient, arguments, _ = gradient_of_a_layer("indexed", mesh)
    with jax.sharding.use_abstract_mesh(mesh):
        text = lowered_for_tpu(gradient, arguments)
    sizes = [
        math.prod(map(int, shape.split("x"))) for shape in set(re.findall(r"tensor<([\dx]+)x[a-z]", text))
    ]
    assert "stablehlo.sort" in text and max(sizes) < 16 * LENGTH**2


@pytest.mark.gpu_compiler
@pytest.mark.thorough
def test_a_gradient_on_a_gpu_fits_the_estimate_that_passes_are_cut_by(monkeypatch):
    monkeypatch.setitem(MODELS, "indexed", CONFIG | {"first_k_dense_replace": 4})
    gradient, arguments, stages = gradient_of_a_layer("indexed", mesh_of(described_gpus("a100")))
    scratch = gradient.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
    assert scratch < LENGTH * stages.footprint.recomputed
