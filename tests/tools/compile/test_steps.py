"""Whole steps, lowered and compiled for TPUs that are only described."""

import json
import math
import re
from dataclasses import replace
from unittest.mock import Mock

import jax
import numpy as np
import pytest

from tests.models.published import PUBLISHED
from tests.tpus import abstract_mesh, lowered_for_tpu
from tpullm import ConfigError, compile_for_tpu
from tpullm.batch.interventions import FINAL_NORM, Interventions
from tpullm.bench.cost_model import CHIPS
from tpullm.config import EngineConfig
from tpullm.executor.build import ModelSetup
from tpullm.executor.device_inputs import Piece
from tpullm.executor.programs import Program, described
from tpullm.layers.context import SiteHooks
from tpullm.tools.cli import main
from tpullm.tools.compile import job as compile_job
from tpullm.tools.compile import tpu as tpu_report
from tpullm.tools.compile.programs import main_programs
from tpullm.tools.compile.topology import wants_compiler
from tpullm.weights.config import ModelConfig
from tpullm.weights.tensors import NoTensors

GIB = 2**30


def folder_of(name, folder, layers=None):
    config = json.loads(json.dumps(PUBLISHED[name]))
    if layers:
        text = config.get("text_config", config)
        text.update(
            {key: value[:layers] for key, value in text.items() if key.endswith("layer_types")},
            num_hidden_layers=layers,
        )
        if "first_k_dense_replace" in text:
            text["first_k_dense_replace"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_lean(report, hidden_size):
    assert report.pool_copies == 0
    assert report.weight_bytes + report.pool_bytes + report.scratch_bytes <= report.memory_bytes
    assert {program.partition("[")[0] for program in report.programs} >= {"forward", "head", "sample"}
    assert "forward[16]" in report.programs
    # No collective is larger than the activations, so none moves a weight.
    for collective in report.collectives:
        if collective.program == "forward[16]":
            assert collective.largest_bytes <= 16 * hidden_size * 4 * report.num_devices


def layers_with_patches(executor, mesh):
    """Run a pass that captures every site on shapes alone, and lower each program that its layers call."""
    forward, texts = executor.forward, {}

    def program(function, donate=()):
        def call(*arguments):
            jitted = jax.jit(function, donate_argnums=donate)
            results = Program("", jitted, arguments).results(mesh)
            if function not in forward.stages.layers:
                return results
            assert arguments[-1].patches
            if function not in texts:
                texts[function] = lowered_for_tpu(jitted, arguments)
            return results._replace(cache=arguments[1])  # which is split over the devices

        return call

    forward.program = program
    forward._nans = lambda shape: described(np.empty(shape, np.float32), mesh)
    sites = tuple(executor.site_tracer.sites)
    piece = Piece(replace(executor.idle_batch, interventions=Interventions(captures=sites)), range(0), 16)
    hooks = SiteHooks({FINAL_NORM: Mock(side_effect=StopIteration)}, sites)  # what follows needs values
    with pytest.raises(StopIteration):
        forward(executor.arguments.weights, executor.pools.types(), piece, (), hooks)
    return list(texts.values())


@pytest.mark.tpu_lowering
@pytest.mark.parametrize(
    ("name", "devices", "options"),
    [
        ("Llama-3-8B", 1, {"quantization": "int8", "max_loras": 1}),
        ("Llama-3.3-70B-FP8-dynamic", 8, {"kv_cache_dtype": "fp8"}),
        ("gpt-oss-120b", 4, {}),
        ("Qwen3-VL-8B", 4, {}),
        ("Qwen3.5-35B-A3B", 4, {"kernels": "pallas", "hf_overrides": {"full_attention_interval": 2}}),
        pytest.param(
            "Qwen3.5-35B-A3B", 8, {"hf_overrides": {"num_hidden_layers": 40}}, marks=pytest.mark.thorough
        ),
        ("Gemma-4-31B", 8, {}),
        ("DeepSeek-V3", 8, {}),
    ],
)
def test_whole_steps_lower(name, devices, options, tmp_path):
    mesh = abstract_mesh("v6e", devices)
    config = EngineConfig(max_model_len=8192, max_num_batched_tokens=16, num_blocks=256, **options)
    setup = ModelSetup(
        ModelConfig.read(folder_of(name, tmp_path, layers=2), config.hf_overrides), config, mesh
    )
    model = setup.model(NoTensors(), packed=True)
    executor = setup.executor(model, setup.limits, model.vocab_size)
    with jax.sharding.use_abstract_mesh(mesh):
        texts = {name: lowered_for_tpu(*call) for name, *call in main_programs(executor, mesh)}
        patched = layers_with_patches(executor, mesh)
    assert any("@tpu_custom_call" in text for text in patched)
    # Sites that are split by head are gathered, Q, K and V as one. Nothing larger is, so no weight moves.
    gathered = re.findall(r"stablehlo.all_gather.* -> tensor<([\dx]+)x[a-z]", "".join(patched))
    largest_site = 16 * max(map(math.prod, executor.site_tracer.sites.values()))
    assert all(math.prod(map(int, shape.split("x"))) <= 3 * largest_site for shape in gathered)
    assert bool(gathered) == (devices > 1)
    assert {name.partition("[")[0] for name in texts} >= {"forward", "head", "mask", "sample", "score"}
    assert "@tpu_custom_call" in texts["forward[16]"]
    assert ("stablehlo.all_reduce" in texts["forward[16]"]) == (devices > 1)
    for program in ("forward[16]", "head[16]", "mask[16]", "sample[16]"):
        assert "stablehlo.all_gather" not in texts[program]


@pytest.mark.tpu_lowering
@pytest.mark.parametrize(
    ("name", "devices", "options"),
    [
        ("Llama-3-8B", 4, {}),
        pytest.param("Llama-3-8B", 1, {"quantization": "int8", "max_loras": 1}, marks=pytest.mark.thorough),
        pytest.param("gpt-oss-120b", 4, {"logprobs_mode": "processed_logprobs"}, marks=pytest.mark.thorough),
    ],
)
def test_a_loop_of_steps_lowers(name, devices, options, tmp_path):
    mesh, shape = abstract_mesh("v6e", devices), {"max_num_batched_tokens": 16, "num_blocks": 256}
    config = EngineConfig(max_model_len=8192, num_scheduler_steps=8, **shape, **options)
    setup = ModelSetup(ModelConfig.read(folder_of(name, tmp_path, layers=2), None), config, mesh)
    executor = setup.executor(setup.model(NoTensors(), packed=True), setup.limits, setup.shapes.vocab_size)
    with jax.sharding.use_abstract_mesh(mesh):
        (loop,) = [program for program in main_programs(executor, mesh) if program.name == "loop[16]"]
        text = lowered_for_tpu(loop.function, loop.arguments)
    assert "@tpu_custom_call" in text and "callback" not in text
    assert text.count("jax.buffer_donor") + text.count("tf.aliasing_output") == len(executor.pools.types())


@pytest.mark.slow
def test_the_report_of_a_compilation_for_cpus(tiny_llama, monkeypatch):
    """All of `report` but the TPU's compiler, which cannot always be had."""
    monkeypatch.setitem(tpu_report._CHIPS, "cpu", CHIPS["v6e"])
    monkeypatch.setattr(compile_job, "wants_compiler", lambda: True)
    monkeypatch.setattr(compile_job, "described_devices", lambda tpu: jax.devices()[:2])
    report = compile_job.run("tpu", "two", str(tiny_llama), {"kernels": "xla", "max_num_batched_tokens": 2})
    assert report.programs == ["forward[2]", "head[2]", "mask[2]", "sample[2]", "score[2]"]
    assert "all-reduce" in str(report) and report.weight_bytes + report.pool_bytes < report.memory_bytes
    assert report.compiled and report.steps == []


@pytest.fixture
def without_libtpu(monkeypatch):
    monkeypatch.setattr(compile_job, "wants_compiler", lambda: False)


@pytest.mark.tpu_lowering
def test_the_report_without_a_compiler(tmp_path, without_libtpu):
    options = {
        "max_model_len": 1024,
        "max_num_batched_tokens": 16,
        "kernels": "pallas",
        "quantization": "int8",
    }
    report = compile_job.run("tpu", "v6e:2x4", str(folder_of("Llama-3.3-70B", tmp_path, layers=4)), options)
    assert not report.compiled and report.pool_copies is None and "NOT COMPILED" in str(report)
    assert report.collectives[0].largest_bytes == 16 * 8192 * 4
    decode, _ = report.steps
    matrices = 4 * 8192 * (10240 + 8192 + 3 * 28672) + 8192 * 128256
    assert decode.least_bytes == pytest.approx((matrices + 16 * 1024 * 4 * 8 * 128 * 2 * 2) / 8, rel=0.003)
    assert decode.least_bytes < decode.moved_bytes < 1.15 * decode.least_bytes
    assert decode.estimated_seconds == pytest.approx(decode.moved_bytes / 1640e9 + decode.sent_bytes / 400e9)


@pytest.mark.tpu_lowering
@pytest.mark.thorough
@pytest.mark.parametrize("chip", ["v5e:2x4", "v6e:2x2", "tpu7x:2x2x1"])
def test_a_decode_step_is_lean_only_with_the_kernels(chip, tmp_path, without_libtpu):
    block_fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    options = {"max_num_batched_tokens": 16, "hf_overrides": block_fp8, "tensor_parallel_size": 4}
    xla, default = (
        compile_job.run("tpu", chip, str(folder_of("Qwen3-32B", tmp_path)), options | kernels).steps[0]
        for kernels in ({"kernels": "xla", "attention_backend": "pallas"}, {})
    )
    assert default.moved_bytes < 1.1 * default.least_bytes and xla.moved_bytes > 3 * xla.least_bytes


@pytest.mark.tpu_lowering
@pytest.mark.thorough
@pytest.mark.skipif(wants_compiler(), reason="there is a libtpu")
def test_the_command_without_libtpu(tmp_path, capsys, monkeypatch):
    folder = folder_of("gpt-oss-120b", tmp_path, layers=2)
    assert main(["compile", str(folder), "--tpu", "v5e:2x2", "--max-num-batched-tokens", "16"]) == 0
    assert "ESTIMATED" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="a topology such as"):
        compile_for_tpu(folder, "v9:2x2")
    monkeypatch.setenv("TPULLM_LIBTPU", str(tmp_path))
    with pytest.raises(ConfigError, match="needs libtpu"):
        compile_for_tpu(folder, "v5e:2x2")


@pytest.mark.tpu_compiler
@pytest.mark.thorough
@pytest.mark.parametrize("chip", ["v5e:2x2", "v6e:2x2", "tpu7x:2x2x1"])
@pytest.mark.parametrize(
    ("name", "quantization"), [("gpt-oss-120b", None), *(("Llama-3-8B", q) for q in ("int8", "fp8", "int4"))]
)
def test_every_pallas_kernel_compiles(name, quantization, chip, tmp_path):
    options = {
        "kernels": "pallas",
        "quantization": quantization,
        "max_loras": 2,
        "max_num_batched_tokens": 16,
    }
    assert_lean(compile_for_tpu(folder_of(name, tmp_path, layers=2), chip, **options), 4096)


@pytest.mark.tpu_compiler
@pytest.mark.thorough
def test_llama_8b_on_one_chip(tmp_path):
    report = compile_for_tpu(folder_of("Llama-3-8B", tmp_path), "v6e:2x2", tensor_parallel_size=1)
    assert_lean(report, 4096)
    assert report.collectives == [] and report.weight_bytes == pytest.approx(2 * 8.03e9, rel=0.01)
    assert report.pool_bytes == pytest.approx(report.pool_tokens * 32 * 8 * 128 * 2 * 2, rel=0.01)


@pytest.mark.tpu_compiler
@pytest.mark.thorough
def test_llama_70b_on_eight_chips(tmp_path):
    report = compile_for_tpu(folder_of("Llama-3.3-70B", tmp_path), "v6e:2x4", max_num_batched_tokens=128)
    assert_lean(report, 8192)
    assert report.weight_bytes == pytest.approx(2 * 70.55e9 / 8, rel=0.01)
    assert {c.operation for c in report.collectives if c.program.startswith("forward")} == {"all-reduce"}


@pytest.mark.tpu_compiler
@pytest.mark.thorough
@pytest.mark.parametrize("name", ["Llama-3.3-70B-FP8-dynamic", "gpt-oss-120b", "Llama-4-Maverick"])
def test_four_layers_of_the_other_kinds_of_model(name, tmp_path):
    assert_lean(
        compile_for_tpu(
            folder_of(name, tmp_path, layers=4), "v6e:2x4", max_model_len=16_384, max_num_batched_tokens=16
        ),
        8192,
    )


@pytest.mark.tpu_compiler
@pytest.mark.thorough
def test_the_command_reports_and_refuses(tmp_path, capsys):
    assert (
        main(
            [
                "compile",
                str(folder_of("Llama-3-8B", tmp_path, layers=1)),
                "--tpu",
                "v5e:2x2",
                "--max-num-batched-tokens",
                "16",
            ]
        )
        == 0
    )
    assert "all-reduce" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="the weights take 32.9 GiB a device"):
        compile_for_tpu(folder_of("Llama-3.3-70B", tmp_path), "v6e:2x2")


@pytest.mark.tpu_compiler
@pytest.mark.thorough
def test_qwen3_vl_8b_and_its_tower_on_four_chips(tmp_path):
    options = {"max_model_len": 22_528, "max_num_batched_tokens": 16}
    report = compile_for_tpu(folder_of("Qwen3-VL-8B", tmp_path), "v6e:2x2", **options)
    assert_lean(report, 4096)
    assert "vision_block[16384]" in report.programs and report.pool_tokens > 22_528
