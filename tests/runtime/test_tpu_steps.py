"""Whole steps, compiled for TPUs that are only described."""

import json

import pytest

from tests.models.published import PUBLISHED
from tpullm import ConfigError, compile_for_tpu
from tpullm.cli import main

pytestmark = pytest.mark.tpu_compiler
GIB = 2**30


def folder_of(name, folder, layers=None):
    config = json.loads(json.dumps(PUBLISHED[name]))
    if layers:
        text = config.get("text_config", config)
        text.update(
            {key: value[:layers] for key, value in text.items() if key.endswith("layer_types")},
            num_hidden_layers=layers,
        )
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


def test_llama_8b_on_one_chip(tmp_path):
    report = compile_for_tpu(folder_of("Llama-3-8B", tmp_path), "v6e:2x2", tensor_parallel_size=1)
    assert_lean(report, 4096)
    assert report.collectives == [] and report.weight_bytes == pytest.approx(2 * 8.03e9, rel=0.01)
    assert report.pool_bytes == pytest.approx(report.pool_tokens * 32 * 8 * 128 * 2 * 2, rel=0.01)


def test_llama_70b_on_eight_chips(tmp_path):
    report = compile_for_tpu(folder_of("Llama-3.3-70B", tmp_path), "v6e:2x4", max_num_batched_tokens=128)
    assert_lean(report, 8192)
    assert report.weight_bytes == pytest.approx(2 * 70.55e9 / 8, rel=0.01)
    assert {c.operation for c in report.collectives if c.program.startswith("forward")} == {"all-reduce"}


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["Llama-3.3-70B-FP8-dynamic", "gpt-oss-120b", "Llama-4-Maverick"])
def test_four_layers_of_the_other_kinds_of_model(name, tmp_path):
    assert_lean(
        compile_for_tpu(
            folder_of(name, tmp_path, layers=4), "v6e:2x4", max_model_len=16_384, max_num_batched_tokens=16
        ),
        8192,
    )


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


@pytest.mark.thorough
def test_qwen3_vl_8b_and_its_tower_on_four_chips(tmp_path):
    options = {"max_model_len": 22_528, "max_num_batched_tokens": 16}
    report = compile_for_tpu(folder_of("Qwen3-VL-8B", tmp_path), "v6e:2x2", **options)
    assert_lean(report, 4096)
    assert "vision_block[16384]" in report.programs and report.pool_tokens > 22_528
