"""The adapter for lm-evaluation-harness, against that harness's transformers back end on local tasks."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.integrations.lm_eval_tasks import answers, assert_agree
from tests.text.chat.families import ASK, Family, saying, speaker
from tests.tiny_models import write_tiny_llama
from tpullm import ConfigError, Engine, RequestError, SamplingParams
from tpullm.text.tokenizers.tokenizer import load_tokenizer

pytestmark = pytest.mark.oracle
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.hub
def test_scores_and_generations_agree(tmp_path):
    from lm_eval.models.huggingface import HFLM

    from tpullm.evaluation import HarnessModel

    engine = Engine(SMOL, dtype="float32", max_model_len=128, num_blocks=64, max_num_batched_tokens=8)
    ours = answers(HarnessModel(engine), tmp_path)
    theirs = answers(HFLM(SMOL, dtype="float32", device="cpu"), tmp_path)
    assert_agree(ours, theirs, 2e-3)


def test_chat_prompts_and_beams_agree_where_the_tokenizer_adds_a_bos(tiny_llama, tmp_path):
    from lm_eval.models.huggingface import HFLM

    from tpullm.evaluation import HarnessModel

    # Without padding ids, which only transformers would choose.
    folder = write_tiny_llama(tmp_path, vocab_size=load_tokenizer(tiny_llama).vocab_size)
    engine = Engine(folder, block_size=4, num_blocks=64, max_num_batched_tokens=4)
    ours, theirs = HarnessModel(engine), HFLM(str(folder), dtype="float32", device="cpu")
    context = ours.apply_chat_template([{"role": "user", "content": "Hello"}])
    assert context.startswith("<s>")
    scoring = [SimpleNamespace(args=(context, " the world"))]
    assert ours.loglikelihood(scoring)[0] == pytest.approx(theirs.loglikelihood(scoring)[0], abs=2e-3)

    def texts(model, until):
        settings = [{"until": until, "max_gen_toks": 6, "num_beams": n} for n in (3, 1)]
        return model.generate_until([SimpleNamespace(args=(context, each)) for each in settings])

    beam, greedy = texts(ours, [])
    assert [beam, greedy] == texts(theirs, []) and beam != greedy
    assert texts(ours, [beam[-1]])[0] == beam.partition(beam[-1])[0]
    with pytest.raises(RequestError, match="num_beams=2 cannot go with sampling"):
        ours.generate_until([SimpleNamespace(args=(context, {"num_beams": 2, "temperature": 1}))])


def test_the_harness_builds_the_model_by_its_name(tiny_llama):
    from lm_eval.api.registry import get_model

    from tpullm.evaluation import HarnessModel

    assert get_model("tpullm") is HarnessModel and get_model("dummy")
    build, flags = HarnessModel.create_from_arg_string, {"batch_size": 1, "device": "cuda:0"}
    model = build(f"pretrained={tiny_llama},dtype=bfloat16,max_length=32,trust_remote_code=True", flags)
    info = model.get_model_info()
    assert (info["model_name"], info["model_dtype"], info["model_sha"]) == (str(tiny_llama), "bfloat16", None)
    with pytest.raises(RequestError, match="max_model_len=32"):
        model.generate_until([SimpleNamespace(args=("Hi", {}))])
    for wrong, reason in {
        "add_bos_token=True": "add_bos_token",
        "device=mps": "mps",
        "enable_thinking=True": "needs a think_end_token",
        "max_length=8,max_model_len=8": "only one",
    }.items():
        with pytest.raises(ConfigError, match=reason):
            build(f"pretrained={tiny_llama},{wrong}", flags)


def test_only_what_follows_the_reasoning_is_an_answer(monkeypatch):
    from tpullm.evaluation import HarnessModel

    engine, seen = speaker("mistral-args"), []
    script, generate = saying(engine, "a.b[ARGS] 4. Or 5"), engine.generate  # A special token ends it.

    def scripted(prompts, params, lora):
        seen.extend(params)
        forced = {"logits_processors": script.logits_processors, "max_tokens": script.max_tokens}
        return generate(prompts, replace(params[0], **forced))

    monkeypatch.setattr(engine, "generate", scripted)
    sampling = {"temperature": 0.5, "seed": 3, "presence_penalty": 1.5, "min_tokens": 1}
    request = [
        SimpleNamespace(args=("Hi", {"until": ["."], "spaces_between_special_tokens": False, **sampling}))
    ]
    assert HarnessModel(engine, max_gen_toks=9).generate_until(request) == ["a"]
    assert seen == [SamplingParams(max_tokens=9, stop=["."], **sampling)]
    assert HarnessModel(engine, think_end_token="[ARGS]").generate_until(request) == ["4"]


def test_the_template_gets_its_variables():
    from tpullm.evaluation import HarnessModel

    engine = speaker(Family("{{ messages[0].content }} {{ enable_thinking }}", ("</s>",)))
    plain, thinking = (
        HarnessModel(engine, think_end_token="</think>", chat_template_kwargs={"enable_thinking": thinks})
        for thinks in (False, True)
    )
    assert (plain.apply_chat_template(ASK), thinking.apply_chat_template(ASK)) == ("Hi False", "Hi True")
    assert plain.tokenizer_name != thinking.tokenizer_name
    with pytest.raises(RequestError, match="enable_thinking"):
        thinking.loglikelihood([SimpleNamespace(args=("a", "b"))])
