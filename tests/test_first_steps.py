"""What a new user, or one who comes from vLLM, tries first."""

import dataclasses
import io
import json
import pickle
import warnings

import pytest

import tpullm
from tests.helpers import finals, greedy, run
from tests.text.chat.families import ASK, speaker
from tpullm import SamplingParams
from tpullm.testing import toy_engine
from tpullm.tools.cli import main


def test_an_output_becomes_json_and_shows_no_private_field():
    params = SamplingParams(seed=0, max_tokens=3, logprobs=1, prompt_logprobs=0)
    (output,) = speaker("hermes").chat(ASK, params)
    sample, plain = output.outputs[0], output.to_dict()
    assert json.loads(json.dumps(plain, allow_nan=False)) == plain
    assert plain["outputs"][0]["message"] == sample.message and plain["metrics"]["num_preemptions"] == 0
    assert plain["outputs"][0]["logprobs"][0][str(sample.token_ids[0])]["rank"] >= 1
    assert (plain["prompt_token_ids"], plain["outputs"][0]["text"]) == (output.prompt_token_ids, sample.text)
    assert not [name for name in (*plain, *plain["outputs"][0]) if name.startswith("_")]
    assert dataclasses.replace(output, request_id="x").prompt_logprobs == output.prompt_logprobs
    assert pickle.loads(pickle.dumps(output)) == output


def test_vllms_spellings_work_or_say_what_to_write():
    engine = toy_engine()
    assert tpullm.LLM is tpullm.Engine and engine.get_tokenizer() is engine.tokenizer
    engine.add_request("a", [1, 2], greedy(2))
    engine.add_request("b", {"prompt_token_ids": [1, 2]}, sampling_params=greedy(3))
    assert {name: len(o.outputs[0].token_ids) for name, o in finals(run(engine)).items()} == {"a": 2, "b": 3}
    with pytest.raises(ImportError, match="use Engine"):
        from tpullm import LLMEngine  # noqa: F401
    with pytest.raises(AttributeError, match="released_pool"):
        engine.sleep()
    with pytest.raises(dataclasses.FrozenInstanceError, match=r"replace\(params, max_tokens=...\)"):
        engine.get_default_sampling_params().max_tokens = 5


def test_the_default_params_are_the_checkpoints(tiny_llama, tmp_path):
    (tmp_path / "config.json").write_text((tiny_llama / "config.json").read_text())
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20}')
    engine = tpullm.Engine(tmp_path, load_format="dummy", skip_tokenizer_init=True)
    assert engine.get_default_sampling_params() == SamplingParams(temperature=0.6, top_k=20, max_tokens=None)


def test_suppressed_tokens_are_banned_by_default(tiny_llama, tmp_path):
    (tmp_path / "config.json").write_text((tiny_llama / "config.json").read_text())
    (tmp_path / "generation_config.json").write_text('{"suppress_tokens": [5, 9]}')
    engine = tpullm.Engine(tmp_path, load_format="dummy", skip_tokenizer_init=True)
    assert engine.get_default_sampling_params().logit_bias == {5: float("-inf"), 9: float("-inf")}


def test_a_misspelt_override_is_reported(tiny_llama):
    with pytest.warns(UserWarning, match="'rope_thetta'.*did you mean 'rope_theta'"):
        tpullm.Engine(tiny_llama, hf_overrides={"rope_thetta": 5.0})
    with warnings.catch_warnings(action="error", category=UserWarning):
        tpullm.Engine(tiny_llama, hf_overrides={"mlp_bias": False, "rope_scaling": None, "dtype": "float32"})


def test_the_command_reads_standard_input(tiny_llama, monkeypatch, capsys):
    flags = ["--model", str(tiny_llama), "--max-tokens", "5", "--max-num-batched-tokens", "8"]
    assert main(["hi", *flags]) == 0
    wanted = capsys.readouterr().out
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\n"))
    assert main(["-", *flags]) == 0 and capsys.readouterr().out == wanted
    assert main(["-", *flags]) == 1 and "standard input is empty" in capsys.readouterr().err


def test_displays_spell_the_first_token_and_say_what_was_evicted():
    (output,) = speaker("hermes").generate("abc", greedy(1, prompt_logprobs=0))
    assert f"[{output.prompt_token_ids[0]}]" not in output._repr_html_() and "abc" in str(output)
    engine = toy_engine(block_size=2, num_blocks=3)
    engine.generate([1] * 5, greedy(1))
    engine.add_request([2] * 5, greedy(1))
    assert "evicted 2 cached blocks" in str(engine.step())
