"""Other people's clients, over loopback."""

import pytest

from tests.integrations.lm_eval_tasks import answers, assert_agree
from tests.integrations.test_lm_eval_oracle import SMOL
from tests.text.chat.families import calling, saying, speaker, written
from tests.tools.openai_api.servers import serving
from tpullm import Engine, SamplingParams

pytestmark = [pytest.mark.frameworks, pytest.mark.thorough]


def answering(engine, cue, without_cue, with_cue):
    """Parameters under which the engine says one of two messages, by whether its prompt has a cue."""
    scripts = [saying(engine, written(engine, message)) for message in (without_cue, with_cue)]

    def insist(output_ids, logits):
        (request,) = engine.core.ledger.live.values()
        return scripts[cue in request.spec.prompt].logits_processors[0](output_ids, logits)

    return SamplingParams(max_tokens=200, logits_processors=[insist])


@pytest.mark.parametrize(
    ("provider", "options"),
    [
        ("openai-api/local/toy", {}),
        ("openai-api/local/toy", {"stream": True}),
        ("openai/toy", {"responses_api": True}),
    ],
)
def test_inspect_runs_a_tool_loop(provider, options, tmp_path):
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import includes
    from inspect_ai.solver import generate, use_tools
    from inspect_ai.tool import tool

    @tool
    def add():
        async def execute(x: int, y: int):
            """Add two numbers.

            Args:
                x: The first.
                y: The second.
            """
            return x + y

        return execute

    engine = speaker("hermes")
    call = calling(("add", {"x": 20, "y": 22}), reasoning_content="I should add.")
    with serving(
        engine, answering(engine, "<result>42", call, {"role": "assistant", "content": "It is 42."})
    ) as server:
        task = Task(
            [Sample("20 + 22?", target="42")], solver=[use_tools(add()), generate()], scorer=includes()
        )
        settings = {"model_base_url": server.url, "model_args": {"api_key": "-", **options}, "max_retries": 0}
        (log,) = eval(task, model=provider, log_dir=str(tmp_path), display="none", **settings)
    assert log.status == "success", log.error
    _, asked, result, answered = log.samples[0].messages
    assert asked.content[0].reasoning == "I should add." and asked.tool_calls[0].arguments == {
        "x": 20,
        "y": 22,
    }
    assert (result.text, answered.text) == ("42", "It is 42.")
    assert log.results.scores[0].metrics["accuracy"].value == 1


@pytest.mark.parametrize("options", [{}, {"model_type": "chat"}])
def test_dspy_gets_typed_answers(options):
    import dspy

    engine = speaker("hermes")
    replies = ["[[ ## answer ## ]]\n42\n\n[[ ## completed ## ]]", '{"answer": 42}']
    messages = [{"role": "assistant", "content": reply} for reply in replies]
    with serving(engine, answering(engine, "JSON object", *messages)) as server:
        lm = dspy.LM("openai/toy", api_base=server.url, api_key="-", cache=False, num_retries=0, **options)
        for adapter in (dspy.ChatAdapter(), dspy.JSONAdapter()):
            with dspy.context(lm=lm, adapter=adapter):
                assert dspy.Predict("question -> answer: int")(question="20 + 22?").answer == 42
    assert engine.core.ledger.num_arrivals == 2


def test_lm_evals_local_completions_agrees_with_the_model_in_process(tmp_path):
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    from tpullm.evaluation import HarnessModel

    engine = Engine(SMOL, dtype="float32", max_model_len=128, num_blocks=64)
    with serving(engine) as server:
        options = {
            "tokenizer": SMOL,
            "tokenizer_backend": "huggingface",
            "batch_size": 2,
            "num_concurrent": 2,
        }
        client = LocalCompletionsAPI(model="toy", base_url=f"{server.url}/completions", **options)
        served = answers(client, tmp_path)
    assert_agree(served, answers(HarnessModel(engine), tmp_path), 1e-3)
