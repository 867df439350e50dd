"""The likelihood of given continuations. A context that the prefix cache holds is not computed again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tpullm.arguments import request_check as check
from tpullm.core import Core
from tpullm.errors import RequestError
from tpullm.generation import place_orders, run_to_end
from tpullm.inputs.prompts import Reading, split_prompts
from tpullm.inputs.tokenizer import Tokenizer
from tpullm.intake import Intake
from tpullm.media import Layout
from tpullm.model_source import LoadedModel
from tpullm.outputs import RequestOutput
from tpullm.params import SamplingParams
from tpullm.request import Order

_SCORING = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)


@dataclass(frozen=True)
class Score:
    """A continuation's tokens, each with its logprob and its rank, which is 1 for the likeliest."""

    token_ids: list[int]
    logprobs: list[float]
    ranks: list[int]

    @property
    def total(self) -> float:
        return math.fsum(self.logprobs)

    @property
    def is_greedy(self) -> bool:
        return all(rank == 1 for rank in self.ranks)


def loglikelihood(
    core: Core, intake: Intake, contexts: object, continuations: object, lora: Sequence[object] | str | None
) -> list[Score]:
    before, after = split_prompts(contexts), split_prompts(continuations)
    if len(before) == 1:
        before = [*before] * len(after)
    if len(before) != len(after):
        raise RequestError(
            f"there are {len(before)} contexts and {len(after)} continuations; give one context, or one each"
        )

    def order(pair: object, params: object, adapter: object) -> Order:
        assert isinstance(pair, tuple)
        context, continuation = token_pair(core.model, *pair)
        return intake.order(
            Reading(Layout(context + continuation), scored_from=len(context)), params, adapter
        )

    orders = place_orders(list(zip(before, after, strict=True)), _SCORING, lora, "raise", order)
    return list(map(_score, run_to_end(core, orders, use_tqdm=False)))


def token_pair(model: LoadedModel, context: object, continuation: object) -> tuple[tuple[int, ...], ...]:
    tokenizer = model.tokenizer
    if tokenizer is None:
        if isinstance(context, str) or isinstance(continuation, str):
            raise RequestError("this engine has no tokenizer, so it scores lists of token ids")
    elif isinstance(context, str) and isinstance(continuation, str):
        context, continuation = _split(tokenizer, context, continuation)
    elif isinstance(context, str):
        context = tokenizer.encode(context)
    elif isinstance(continuation, str):
        continuation = tokenizer.encode(continuation, add_special_tokens=False)
    size = model.vocabulary.size
    before, after = (
        check.token_ids("a context", context, size),
        check.token_ids("a continuation", continuation, size),
    )
    if not before:
        start = tokenizer.bos_token_id if tokenizer else None
        before = model.vocabulary.eos_token_ids[:1] if start is None else (start,)
        if not before:
            raise RequestError("a context is empty, and the model has no BOS or EOS to stand for it")
        if after[:1] == before:
            after = after[1:]
    return before, after


def _split(tokenizer: Tokenizer, context: str, continuation: str) -> tuple[list[int], list[int]]:
    """As lm-evaluation-harness does: a context's last spaces move on, and the two are encoded as one."""
    if not context:
        return [], tokenizer.encode(continuation, add_special_tokens=False)
    before = tokenizer.encode(context.rstrip())
    return before, tokenizer.encode(context + continuation)[len(before) :]


def _score(output: RequestOutput) -> Score:
    if error := output.outputs[0].error:
        raise RequestError(f"scoring failed: {error}")
    pairs = zip(output.prompt_token_ids, output.prompt_logprobs or (), strict=True)
    scored = [(token, entry[token]) for token, entry in pairs if entry]
    return Score([token for token, _ in scored], [p.logprob for _, p in scored], [p.rank for _, p in scored])
