"""What each display shows, taken from public attributes and cut to a bounded size."""

from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import TypeVar

from tpullm.display.blocks import block_map, block_runs
from tpullm.display.parts import Owner, Panel, Passage, Share, Table, Token, clipped, counted
from tpullm.engine import Engine
from tpullm.errors import TpullmError
from tpullm.outputs import CompletionOutput, Logprobs, RequestOutput, StepResult
from tpullm.plan import Event, Row, StepPlan
from tpullm.sched.state import EngineState, RequestView

T = TypeVar("T")
Cells = Sequence[str | Owner | Share]

MAX_ROWS = 12
MAX_SAMPLES = 4
MAX_TOKENS = 160
MAX_CHARACTERS = 1200
_MAX_IDS = 24


@singledispatch
def panel_of(thing: object) -> Panel:
    raise TypeError(f"tpullm has no display for {type(thing).__name__}")


@panel_of.register
def _engine(engine: Engine) -> Panel:
    stats = engine.stats()
    facts = [
        f"max_model_len {engine.max_model_len:,}",
        f"{counted(stats.num_generated_tokens, 'token')} generated",
    ]
    if stats.num_cached_tokens:
        facts.append(f"{stats.cache_hit_rate:.0%} cache hits")
    if stats.num_preemptions:
        facts.append(counted(stats.num_preemptions, "preemption"))
    if stats.num_draft_tokens:
        facts.append(f"{stats.draft_acceptance_rate:.0%} of drafts accepted")
    try:
        state = engine.state()
    except TpullmError:
        return Panel("Engine, closed", facts)
    inside = _state(state)
    return Panel(f"Engine after {counted(state.num_steps, 'step')}", [*inside.facts, *facts], inside.parts)


@panel_of.register
def _state(state: EngineState) -> Panel:
    def progress(view: RequestView) -> Cells:
        return (
            Owner(view.id, view.sample_index),
            *(f"{n:,}" for n in (view.num_prompt_tokens, view.num_output_tokens, view.num_computed_tokens)),
            Share(view.num_computed_tokens, 0, view.num_tokens),
            block_runs(view.block_ids),
        )

    def place(view: RequestView) -> Cells:
        counts = (view.num_prompt_tokens, view.num_output_tokens, view.priority)
        return Owner(view.id, view.sample_index), *(f"{n:,}" for n in counts)

    return Panel(
        f"State after {counted(state.num_steps, 'step')}",
        [
            f"{len(state.running):,} running",
            f"{len(state.waiting):,} waiting",
            f"{counted(state.num_blocks, 'block')} of {counted(state.block_size, 'token')}",
        ],
        [
            *_table(
                "Running", ("request", "prompt", "output", "computed", "", "blocks"), state.running, progress
            ),
            *_table("Waiting", ("request", "prompt", "output", "priority"), state.waiting, place),
            block_map(state),
        ],
    )


@panel_of.register
def _plan(plan: StepPlan) -> Panel:
    def cells(row: Row) -> Cells:
        return (
            Owner(row.request_id, row.sample_index),
            _work(row),
            f"{row.start:,}",
            f"{row.num_tokens:,}",
            Share(row.start, row.num_tokens, max(row.end, row.num_prompt_tokens)),
            block_runs(row.block_ids),
        )

    facts = [counted(len(plan.rows), "row"), counted(plan.num_tokens, "token")]
    return Panel(
        "Plan", facts, _table("Rows", ("request", "work", "start", "tokens", "", "blocks"), plan.rows, cells)
    )


@panel_of.register
def _step(step: StepResult) -> Panel:
    def happening(event: Event) -> Cells:
        owner = Owner(event.request_id, event.sample_index or 0)
        return owner, event.kind, event.reason or "", block_runs(event.block_ids)

    def news(pair: tuple[str, CompletionOutput]) -> Cells:
        request_id, sample = pair
        so_far = repr(clipped(sample.text, 60)) if sample.text else _ids(sample.token_ids, 8)
        return Owner(request_id, sample.index), f"{len(sample.token_ids):,}", so_far, _ending(sample)

    plan = _plan(step.plan)
    samples = [(output.request_id, sample) for output in step.outputs for sample in output.outputs]
    return Panel(
        f"Step {step.number:,}",
        plan.facts,
        [
            *plan.parts,
            *_table("Events", ("request", "event", "reason", "blocks"), step.events, happening),
            *_table("Outputs", ("request", "tokens", "so far", "finish"), samples, news),
        ],
    )


@panel_of.register
def _request(output: RequestOutput) -> Panel:
    ids = output.prompt_token_ids
    facts = ["finished" if output.finished else "unfinished", counted(len(ids), "prompt token")]
    if output.num_cached_tokens:
        facts.append(f"{output.num_cached_tokens:,} from the cache")
    if output.metrics.num_preemptions:
        facts.append(counted(output.metrics.num_preemptions, "preemption"))
    if len(output.outputs) > MAX_SAMPLES:
        facts.append(f"the first {MAX_SAMPLES} of {len(output.outputs):,} samples")
    parts = _passages("Prompt", output.prompt, ids, output.prompt_logprobs)
    for sample in output.outputs[:MAX_SAMPLES]:
        caption = f"Output {sample.index} ({', '.join(_sample_facts(sample))})"
        parts += _passages(caption, sample.text, sample.token_ids, sample.logprobs)
    return Panel(f"Request {Owner(output.request_id)}", facts, parts)


@panel_of.register
def _completion(sample: CompletionOutput) -> Panel:
    parts = _passages("", sample.text, sample.token_ids, sample.logprobs)
    return Panel(f"Output {sample.index}", _sample_facts(sample), parts)


def _table(
    caption: str, columns: Sequence[str], items: Sequence[T], cells: Callable[[T], Cells]
) -> list[Table]:
    """No table for no items, and no column that would be blank."""
    rows = [cells(item) for item in items[:MAX_ROWS]]
    kept = [i for i in range(len(columns)) if any(row[i] != "" for row in rows)]
    trimmed = [[row[i] for i in kept] for row in rows]
    return [Table(caption, [columns[i] for i in kept], trimmed, len(items) - len(rows))] if rows else []


def _work(row: Row) -> str:
    if row.num_drafts:
        return f"decode + {counted(row.num_drafts, 'draft')}"
    if row.end <= row.num_prompt_tokens:
        return "prefill"
    return "decode" if row.num_tokens == 1 else "recompute"


def _sample_facts(sample: CompletionOutput) -> list[str]:
    facts = [counted(len(sample.token_ids), "token"), _ending(sample) or "unfinished"]
    return (
        facts if sample.cumulative_logprob is None else [*facts, f"logprob {sample.cumulative_logprob:.2f}"]
    )


def _ending(sample: CompletionOutput) -> str:
    cause = sample.error or (None if sample.stop_reason is None else repr(sample.stop_reason))
    return (sample.finish_reason or "") + (f": {clipped(cause, 160)}" if cause else "")


def _passages(
    caption: str, text: str | None, token_ids: Sequence[int], logprobs: Sequence[Logprobs | None] | None
) -> list[Passage]:
    unscored = Passage(caption, [Token(clipped(text, MAX_CHARACTERS) if text else _ids(token_ids, _MAX_IDS))])
    if not logprobs or not any(logprobs):
        return [unscored]

    def token(position: int) -> Token:
        token_id, entry = token_ids[position], logprobs[position] if position < len(logprobs) else None
        if not entry:
            return Token(f"[{token_id}]")
        score = entry[token_id]
        return Token(clipped(score.decoded_token or f"[{token_id}]", 40), score.logprob, score.rank)

    count, half = len(token_ids), MAX_TOKENS // 2
    if count <= MAX_TOKENS:
        tokens = list(map(token, range(count)))
    else:
        gap = Token(f" …{count - MAX_TOKENS:,} more… ")
        tokens = [*map(token, range(half)), gap, *map(token, range(count - half, count))]
    # A prompt's first token has no entry to spell it, and a character may be split over tokens.
    if text and (not logprobs[0] or any("\ufffd" in token.text for token in tokens)):
        return [unscored, Passage("Its tokens", tokens)]
    return [Passage(caption, tokens)]


def _ids(token_ids: Sequence[int], limit: int) -> str:
    half = limit // 2
    shown = token_ids if len(token_ids) <= limit else [*token_ids[:half], "…", *token_ids[-half:]]
    return f"[{', '.join(map(str, shown))}]"
