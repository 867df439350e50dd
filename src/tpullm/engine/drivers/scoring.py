"""The likelihood of given continuations. A context that the prefix cache holds is not computed again."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from tpullm.base.arguments import request_check as check
from tpullm.batch.media import Layout
from tpullm.engine.drivers.generation import Steppable, check_requests, run_to_end
from tpullm.engine.model import LoadedModel
from tpullm.errors import RequestError
from tpullm.outputs import RequestOutput
from tpullm.params import SamplingParams
from tpullm.sched.request import RequestSpec
from tpullm.text.prompts import ParsedPrompt, refuse_if_far_too_long, split_prompts
from tpullm.text.tokenizers.tokenizer import Tokenizer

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
    engine: Steppable,
    contexts: object,
    continuations: object,
    lora: object,
    edit: Mapping[str, Callable] | None = None,
) -> list[Score]:
    model, scoring = engine.core.model, replace(_SCORING, edit=edit)
    before, after = split_prompts(contexts), split_prompts(continuations)
    if len(before) == 1:
        before = [*before] * len(after)
    if len(before) != len(after):
        raise RequestError(
            f"there are {len(before)} contexts and {len(after)} continuations; give one context, or one each"
        )

    def spec(pair: object, params: object, adapter: object) -> RequestSpec:
        assert isinstance(pair, tuple)
        for source in pair:
            refuse_if_far_too_long(source, model.tokenizer, model.limits.max_model_len)
        context, continuation = token_pair(model, *pair)
        prompt = ParsedPrompt(Layout(context + continuation), scored_from=len(context))
        return engine.validator.spec(prompt, params, adapter)

    specs = check_requests(list(zip(before, after, strict=True)), scoring, lora, "raise", spec)
    return list(map(_score, run_to_end(engine, specs, use_tqdm=False)))


def token_pair(model: LoadedModel, context: object, continuation: object) -> tuple[tuple[int, ...], ...]:
    tokenizer, size, original = model.tokenizer, model.vocabulary.size, continuation
    if tokenizer is None:
        if isinstance(context, str) or isinstance(continuation, str):
            raise RequestError("this engine has no tokenizer, so it scores lists of token ids")
    elif isinstance(context, str) and isinstance(continuation, str):
        context, continuation = _split(tokenizer, context, continuation)
    elif isinstance(context, str):
        context = encode_context(tokenizer, context)
    before = check.token_ids("a context", context, size)
    if tokenizer and isinstance(continuation, str):
        continuation = _encode_after(tokenizer, before, continuation)
    after = check.token_ids("a continuation", continuation, size)
    if isinstance(original, str) and original and not after:
        raise RequestError(f"the tokenizer drops the continuation {original!r:.80}, so it has no likelihood")
    if not before:
        start = tokenizer.bos_token_id if tokenizer else None
        before = model.vocabulary.eos_token_ids[:1] if start is None else (start,)
        if not before:
            raise RequestError("a context is empty, and the model has no BOS or EOS to stand for it")
        if after[:1] == before and len(after) > 1:
            after = after[1:]
    return before, after


def encode_context(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encode with no EOS, and with one BOS if the model wants it, even if a chat template wrote one."""
    opening, ids = _opening(tokenizer), tokenizer.encode(text, add_special_tokens=False)
    return ids if ids[: len(opening)] == opening else opening + ids


def _opening(tokenizer: Tokenizer) -> list[int]:
    """Return the tokens that the tokenizer puts before every text."""
    bare = tokenizer.encode("a", add_special_tokens=False)
    return list(takewhile(lambda id_: id_ not in bare, tokenizer.encode("a")))


def _split(tokenizer: Tokenizer, context: str, continuation: str) -> tuple[list[int], list[int]]:
    """Encode the two as one text and move the context's last spaces on, as lm-evaluation-harness does.

    A token that reaches across the join moves on too, where the harness would leave its text unscored.
    """
    if not context:
        return [], tokenizer.encode(continuation, add_special_tokens=False)
    alone, whole = (encode_context(tokenizer, text) for text in (context.rstrip(), context + continuation))
    shared = sum(1 for _ in takewhile(bool, map(operator.eq, alone, whole)))
    return whole[:shared], whole[shared:]


def _encode_after(tokenizer: Tokenizer, context: Sequence[int], text: str) -> list[int]:
    """SentencePiece puts a space before a text, which belongs only at the start of a sequence."""
    alone = tokenizer.encode(text, add_special_tokens=False)
    is_at_start = list(context) in ([], _opening(tokenizer))
    if is_at_start or b"".join(map(tokenizer.token_bytes, alone)) == text.encode():
        return alone
    lead, ids = (tokenizer.encode("\n" + rest, add_special_tokens=False) for rest in ("", text))
    return ids[len(lead) :] if ids[: len(lead)] == lead else alone


def _score(output: RequestOutput) -> Score:
    if error := output.outputs[0].error:
        raise RequestError(f"scoring failed: {error}")
    pairs = zip(output.prompt_token_ids, output.prompt_logprobs or (), strict=True)
    scored = [(token, entry[token]) for token, entry in pairs if entry]
    return Score([token for token, _ in scored], [p.logprob for _, p in scored], [p.rank for _, p in scored])
