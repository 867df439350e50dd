"""A local task of each kind that lm-evaluation-harness has."""

import json

import pytest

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


def answers(model, folder):
    import lm_eval
    from lm_eval.tasks import TaskManager

    (data := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(data), "cache_dir": str(folder)}}
    tasks = [{"task": k, "output_type": k, "test_split": "train", **source, **v} for k, v in TASKS.items()]
    manager = TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0)
    return {k: [r for s in results["samples"][k] for r in s["filtered_resps"]] for k in TASKS}


def assert_agree(ours, theirs, tolerance):
    assert ours["generate_until"] == theirs["generate_until"]
    assert ours["loglikelihood_rolling"] == pytest.approx(theirs["loglikelihood_rolling"], abs=tolerance)
    assert ours["multiple_choice"] == [
        pytest.approx(pair, abs=tolerance) for pair in theirs["multiple_choice"]
    ]
