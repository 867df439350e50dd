"""The adapter for lm-evaluation-harness, against that harness's transformers back end on local tasks."""

import json
from types import SimpleNamespace

import pytest

from tests.tiny_models import write_tiny_llama
from tpullm import Engine, RequestError
from tpullm.text.tokenizers.tokenizer import load_tokenizer

pytestmark = pytest.mark.oracle
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = [
    {"text": "The capital of France is", "choices": ["Paris", "a small Rome"], "label": 0},
    {"text": "Count: one, two, three, ", "choices": ["nine", "four"], "label": 1},
    {"text": "Rivers run down to the", "choices": ["sea", "café"], "label": 0},
]
TASKS = {
    "multiple_choice": {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "label"},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "text"},
    "generate_until": {
        "doc_to_text": "text",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 5},
    },
}


@pytest.mark.hub
def test_scores_and_generations_agree(tmp_path):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from tpullm.evaluation import HarnessModel

    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(data), "cache_dir": str(tmp_path)}}

    def answers(model):
        tasks = [
            {"task": k, "output_type": k, "test_split": "train", **source, **v} for k, v in TASKS.items()
        ]
        manager = TaskManager(include_defaults=False)
        results = lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0)
        return {k: [r for s in results["samples"][k] for r in s["filtered_resps"]] for k in TASKS}

    engine = Engine(SMOL, dtype="float32", max_model_len=128, num_blocks=64, max_num_batched_tokens=8)
    ours, theirs = answers(HarnessModel(engine)), answers(HFLM(SMOL, dtype="float32", device="cpu"))
    assert ours["generate_until"] == theirs["generate_until"]
    assert ours["loglikelihood_rolling"] == pytest.approx(theirs["loglikelihood_rolling"], abs=2e-3)
    assert ours["multiple_choice"] == [pytest.approx(pair, abs=2e-3) for pair in theirs["multiple_choice"]]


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
