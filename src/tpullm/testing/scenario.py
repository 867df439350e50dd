"""An engine under test, with the checks that need a memory of what it was asked and what it answered."""

import fnmatch
import gc
import os
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from tpullm.batch.executor import DraftContext
from tpullm.batch.interventions import EMBED, EXPERTS, PAIRWISE
from tpullm.batch.plan import blocks_in, first_blocks
from tpullm.engine.engine import Engine
from tpullm.engine.model import ModelSource
from tpullm.errors import RequestError, TpullmError
from tpullm.outputs import RequestOutput, StepResult
from tpullm.params import SamplingParams
from tpullm.sched.request import Sample
from tpullm.testing.faults import ERRORS, Fault, FaultyModel, Interrupt, at_line, interrupted
from tpullm.testing.job import PLACEHOLDER, Job, Ripple
from tpullm.testing.replay import replay
from tpullm.testing.solo import TOLERANCE, Expected, Model, Reused, Solo, compare, load_once, run_solo
from tpullm.testing.toy import ToyModel

_MOST_MEMORY_MAPS = 45_000

Drafts = Literal["ngram", "good", "bad", "mixed", "model"] | Mapping[str, object]
"""A kind of drafter, or the `speculative_config` of a draft head."""
Call = Literal["look", "plan", "add", "abort", "reset", "update_weights", "generate", "drop_stream", "fork"]
Place = Literal["executor", "drafter"] | int

SMALL_TOY = ToyModel(vocab_size=8, eos_token_id=7, letters=True, image_token_id=PLACEHOLDER)
"""It has so few tokens that prefixes repeat, stop strings match and EOS comes often."""
MAX_MODEL_LEN = 40

# These run more lines the first time, so counting them would move an interrupt from one run to the next.
_CACHING_CODE = ("config", "text/tokenizers", "kernels", "layers", "models", "executor")

_REFUSED_IN = {
    "executor": {"update_weights", "generate"},
    "drafter": {"add", "fork", "update_weights", "generate"},
}
_NO_ROOM = "in use|does not fit|With its images|all see each other|kv_compression cannot"
_NO_FORK = (
    "ended|sample_index|does not compute its prompt again|prompt_embeds|does not fit|kv_compression cannot"
)
_REFUSED_SOMEWHERE = {"plan", *_REFUSED_IN["drafter"]}


class Scenario:
    """Each method does one thing to the engine and checks the outcome against solo runs and the dense pass.

    When a check fails, the error's note is a script that makes it fail again.
    """

    def __init__(self, model: Model = SMALL_TOY, drafts: Drafts | None = None, **engine_options: Any) -> None:
        source = os.fspath(model) if isinstance(model, os.PathLike) else model
        arguments = [] if model == SMALL_TOY else [repr(source)]
        arguments += _keywords(drafts=drafts, **engine_options)
        self._opening = f"s = Scenario({', '.join(arguments)})"
        self.lines: deque[str] = deque(maxlen=1000)
        self._drafts = drafts
        self._expected: dict[str, deque[Expected]] = {}
        """An id may be used again before its last holder's last output is returned, so each has a queue."""
        self.checked: Counter[str] = Counter()
        """This counts the requests that have ended and been judged, by feature, and what steps did."""
        self._source = Reused(model)
        self._faulty = FaultyModel(self._source)
        options = {"max_model_len": MAX_MODEL_LEN, "check_invariants": True, "record": True, **engine_options}
        if drafts:
            options["speculative_config"] = {"num_speculative_tokens": 3, **self._drafter(model, drafts)}
        self.engine, self._recording = Engine(self._faulty, **options), options["record"]
        self._tolerance = 0 if options.get("deterministic") else TOLERANCE
        self._solo = Solo.beside(model, self._source.shared.model, options)
        self._version = 0
        self._intruders: dict[Place, Callable[[], None]] = {}
        for executor in self._faulty.executors:
            executor.meanwhile = lambda: self._reach("executor")

    def add(
        self,
        prompt: Sequence[int],
        request_id: str | None = None,
        priority: int = 0,
        *,
        images: Sequence[tuple[int, int, int]] = (),
        embedded: bool = False,
        lora: int | None = None,
        **params: Any,
    ) -> None:
        """`params` are SamplingParams' fields, with an amount for each function and each steering vector.

        A request that samples needs a seed. Each of `images` is a shade, a height and a width, and takes the
        place of a token 2. `lora` is the number of an adapter.
        """
        extras = {"priority": priority, "images": images, "embedded": embedded, "lora": lora}
        extras = {name: value for name, value in extras.items() if value}
        with self._line("add", repr(prompt), *_keywords(request_id=request_id, **extras, **params)):
            embedded = embedded and not self.engine.core.model.shape.needs_token_ids
            job = Job(tuple(prompt), self._sampling(params, embedded), tuple(images), embedded, lora)
            before = self.engine.state()
            try:
                request_id = job.submit(self.engine, request_id=request_id, priority=priority)
            except RequestError as error:
                assert re.search(_NO_ROOM, str(error)), f"refused for no good reason: {error}"
                assert self.engine.state() == before, "a refused request changed the engine"
            else:
                self._expect(request_id, job)

    def fork(self, request_id: str, sample_index: int = 0, **params: Any) -> None:
        """Fork a sample. It must go on as a request for its tokens would, without computing them."""
        with self._line("fork", repr(request_id), *_keywords(sample_index=sample_index or None, **params)):
            before = self.engine.state()
            name = self._fork(request_id, sample_index, params)
            if name is None:
                assert self.engine.state() == before, "a refused fork changed the engine"
                return
            self._check_inheritance(name, self.engine.core.ledger.live[request_id].samples[sample_index])

    def step(self, count: int = 1) -> None:
        with self._line("step", repr(count)):
            for _ in range(count):
                before, plan = self.engine.state(), self.engine.plan()
                assert self.engine.state() == before, "plan() changed the engine"
                assert self._take(self.engine.step()).plan == plan, "step() did not run what plan() said"

    def abort(self, request_id: str) -> None:
        with self._line("abort", repr(request_id)):
            self.engine.abort_request(request_id)
            for expected in self._expected.get(request_id, ()):
                expected.aborted = True
            assert request_id not in self.live_ids(), "an aborted request is still queued"

    def reset_prefix_cache(self) -> None:
        with self._line("reset_prefix_cache"):
            self.engine.reset_prefix_cache()
            assert self.engine.state().num_cached_blocks == 0, "blocks are still cached"

    def update_weights(self, weights: int = 0, keep_kv: bool = False) -> None:
        """Swap in the weights with this number, of which 0 is those that the model was loaded with."""
        with self._line("update_weights", repr(weights), *_keywords(keep_kv=keep_kv or None)):
            before = self.engine.state()
            self.engine.update_weights(self._source.shared.params(weights), keep_kv=keep_kv)
            for request_id in set(self.live_ids()):
                expected = self._expected[request_id][-1]
                if weights != self._solo.weights:
                    views = [view for view in before.running + before.waiting if view.id == request_id]
                    expected.updates.append(({v.sample_index: v.num_output_tokens for v in views}, weights))
                    expected.comparable = False
                    expected.has_stale_kv |= keep_kv
            self._solo = replace(self._solo, weights=weights)
            after = self.engine.state()
            assert not keep_kv or after == before, "keep_kv did not keep it"
            assert keep_kv or not (after.running or after.num_cached_blocks), "KV of the old weights was kept"
            self._version += 1

    def release_pool(self) -> None:
        with self._line("release_pool"), self.engine.released_pool():
            self.engine.check_invariants()
            assert not self.engine.state().running, "a sample holds blocks of a pool that is gone"

    def fail(self, fault: Fault, row: int = 0) -> None:
        """Run a step in which the executor misbehaves."""
        with self._line("fail", repr(fault), *_keywords(row=row or None)):
            if not (rows := self.engine.plan().rows):
                return
            victim = rows[row % len(rows)]
            beside = [other for other in rows if other.replica == victim.replica]
            self._faulty.executors[victim.replica].inject(fault, beside.index(victim))
            if fault in ERRORS:
                with suppress(ERRORS[fault]):
                    self.engine.step()
                    raise AssertionError(f"the fault {fault!r} went unnoticed")
                return
            self._expected[victim.request_id][-1].may_fail = True
            samples = {output.request_id: output.outputs for output in self._take(self.engine.step())}
            ended = victim.request_id in samples and samples[victim.request_id][victim.sample_index].error
            if fault == "nan":
                assert ended, "a row with NaN logits went on"
                state = self.engine.state()
                cached = (state.replicas or [state])[victim.replica].cached_block_ids
                assert set(cached).isdisjoint(blocks_in(victim.tables)), (
                    "a block that met NaN is still cached"
                )

    def interrupt(self, line: int) -> bool:
        """Run a step with Ctrl-C at its `line`-th line, and return whether it was that long."""
        with self._line("interrupt", repr(line)):
            try:
                self._take(interrupted(self.engine.step, line, skip=_CACHING_CODE))
            except Interrupt:
                self.engine.check_invariants()
                return True
            return False

    def intrude(self, call: Call, at: Place) -> bool:
        """Run a step with a call inside it: from a callback, or at that line as from a signal handler.

        Returns whether the step came to that place. If not, the call follows it.
        """
        with self._line("intrude", repr(call), repr(at)):
            action, errors = self._intrusion(call), list[Exception]()

            def intruder() -> None:
                try:
                    action()
                except Exception as error:  # which the step might swallow
                    errors.append(error)

            self._intruders[at] = intruder
            line = at if isinstance(at, int) else -1
            self._take(at_line(self.engine.step, line, lambda: self._reach(line), skip=_CACHING_CODE))
            reached = at not in self._intruders
            self._reach(at)
            for error in errors:
                if type(error) is not TpullmError or "in the middle of" not in str(error):
                    raise error
                assert reached and call in _REFUSED_SOMEWHERE, f"{call} was refused"
            if reached and isinstance(at, str):
                assert bool(errors) == (call in _REFUSED_IN[at]), f"{call} in the {at} gave {errors}"
            self.engine.check_invariants()
            wanted = {id_ for id_, holders in self._expected.items() if not holders[-1].aborted}
            assert wanted >= set(self.live_ids()), "a request that was aborted or dropped is still queued"
            return reached

    def drain(self) -> None:
        """Step to the end, which must come, and check that nothing is lost or left over."""
        with self._line("drain"):
            # In the worst case every sample is computed a token a step, and again for each token it gains.
            for _ in range(1 + (1 + len(self.live_ids())) * self.engine.max_model_len**2):
                if not self.engine.has_unfinished_requests():
                    break
                self._take(self.engine.step())
            assert not self._expected, f"requests {list(self._expected)} never ended"
            state = self.engine.state()
            assert state.num_free_blocks == state.num_blocks, "an idle engine holds blocks"
            if self._recording:
                assert replay(self.engine.trace).state() == state, "the replay ends in another state"

    def live_ids(self) -> list[str]:
        state = self.engine.state()
        return [view.id for view in state.running + state.waiting]

    def script(self) -> str:
        imports = "from tpullm import *\nfrom tpullm.testing import *\n"
        if any("kv_compression=" in line for line in self.lines):
            imports += "from tpullm.compression import H2O, TOVA, KeyNorm, SnapKV, StreamingLLM\n"
        return "\n".join([imports, self._opening, *self.lines])

    def propose(self, contexts: Sequence[DraftContext]) -> list[list[int]]:
        """Draft the solo run's next tokens, spoilt never, always or now and then."""
        self._reach("drafter")
        answers = []
        for context in contexts:
            row, num_output = context.row, len(context.token_ids) - context.row.num_prompt_tokens
            holders = self._expected.get(row.request_id)  # `generate` and `stream` name their own
            truth = holders[-1].solo.outputs[row.sample_index].token_ids[num_output:] if holders else []
            spoilt = {"good": len(truth), "bad": 0}.get(str(self._drafts), sum(context.token_ids) % 4)
            answers.append([*truth[:spoilt], *(token ^ 1 for token in truth[spoilt:][:2]), -1, 2**40])
        return answers

    def _drafter(self, model: Model, drafts: Drafts) -> Mapping[str, object]:
        if isinstance(drafts, Mapping):
            return drafts
        if drafts == "model":
            return {"model": "toy" if isinstance(model, ModelSource) else model}
        return {"method": "ngram", "prompt_lookup_min": 1} if drafts == "ngram" else {"method": self}

    def _sampling(self, fields: Mapping[str, Any], embedded: bool = False) -> SamplingParams:
        """Names of sites stand for those that this request can have, so "*" is all of them."""
        sites = [site for site in paged_sites(self.engine) if not (embedded and site == EMBED)]
        edits, width = fields.get("edit", {}).items(), self.engine.hidden_size
        transform = fields.get("logits_transform")
        resolved = {
            "capture": [site for name in fields.get("capture", ()) for site in fnmatch.filter(sites, name)],
            "edit": {site: Ripple(amount) for name, amount in edits for site in fnmatch.filter(sites, name)},
            "steering": {layer: [amount] * width for layer, amount in fields.get("steering", {}).items()},
            "logits_transform": transform and Ripple(transform),
        }
        return SamplingParams(**{"temperature": 0, **fields, **{k: v or None for k, v in resolved.items()}})

    def _expect(self, request_id: str, job: Job) -> Expected:
        solo_output = run_solo(self._solo, job)
        expected = Expected(job, solo_output, self._solo.weights, self._version, self._tolerance)
        self._expected.setdefault(request_id, deque()).append(expected)
        return expected

    def _fork(self, request_id: str, sample_index: int, params: dict[str, Any]) -> str | None:
        """Return the new id, or None if the fork is refused."""
        parent = self._expected[request_id][-1] if request_id in self._expected else None
        old, sampling = parent.job.params if parent else SamplingParams(), self._sampling(params)
        if old.steering or old.edit:
            sampling = replace(sampling, steering=old.steering, edit=old.edit, record_choices=False)
        try:
            name = self.engine.fork(request_id, sample_index=sample_index, sampling_params=sampling)
        except RequestError as error:
            stops_early = 0 in (old.max_tokens, sampling.max_tokens)  # and then has no KV in later layers
            assert stops_early or re.search(_NO_FORK, str(error)), f"refused for no good reason: {error}"
            return None
        assert parent
        tokens = self.engine.core.ledger.live[request_id].samples[sample_index].output_ids
        job = replace(parent.job, params=sampling, continued=(*parent.job.continued, *tokens))
        # Under its parent's grammar it goes on in mid-text, which a solo run cannot.
        resumed = sampling.structured_outputs and sampling.structured_outputs == old.structured_outputs
        expected = self._expect(name, job)
        expected.comparable, expected.has_stale_kv = not (parent.has_stale_kv or resumed), parent.has_stale_kv
        return name

    def _check_inheritance(self, fork_id: str, parent: Sample) -> None:
        """If the next step admits a new fork, it must start within a block of where its parent stands."""
        limits = self.engine.core.model.limits
        # A block behind a window and a snapshot are the cache's, and so may have been evicted.
        if limits.num_states or any(group.lookback for group in limits.groups):
            return
        if not (parent.shares_kv and self.engine.core.ledger.live[fork_id].samples[0].shares_kv):
            return
        inherited = set(blocks_in(first_blocks(parent.tables, limits.blocks_for(parent.num_computed))))
        for row in self.engine.plan().rows:
            if row.request_id == fork_id:
                redone = parent.num_computed - row.start
                assert redone < limits.block_size + limits.drops_blocks, f"a fork redoes {redone} tokens"
                return
            new_blocks = [block for table in row.tables for block in table[limits.blocks_for(row.start) :]]
            if row.replica == parent.request.replica and not inherited.isdisjoint(new_blocks):
                return  # the parent drops a block in this step, and a full pool reuses it

    def _reach(self, place: Place) -> None:
        if intruder := self._intruders.pop(place, None):
            intruder()

    def _intrusion(self, call: Call) -> Callable[[], object]:
        engine, params = self.engine, SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
        victims, streams = [row.request_id for row in engine.plan().rows[:1]], []
        if call == "drop_stream" and engine.tokenizer:
            streams.append(engine.stream("a", params))
            next(streams[0], None)

        def look() -> object:
            return str(engine), engine.has_unfinished_requests(), self._recording and engine.trace

        def add() -> None:
            lines = self.lines.copy()
            try:
                self.add([1], max_tokens=3)
            finally:
                self.lines = lines

        def abort() -> None:
            engine.abort_request(victims)
            for request_id in self._expected.keys() & victims:
                self._expected[request_id][-1].aborted = True

        def update_weights() -> None:
            engine.update_weights(engine.params)
            self._version += 1

        def generate() -> None:
            (output,) = engine.generate([1], params, use_tqdm=False)
            job = Job((1,), params)
            compare(output, Expected(job, run_solo(self._solo, job)))

        def plan() -> None:
            engine.plan()
            engine.check_invariants()

        def fork() -> None:
            self._fork(victims[0] if victims else "", 0, {"max_tokens": 3})

        actions = {f.__name__: f for f in (look, plan, add, abort, update_weights, generate, fork)}
        return {**actions, "reset": engine.reset_prefix_cache, "drop_stream": streams.clear}[call]

    @contextmanager
    def _line(self, method: str, *arguments: str) -> Iterator[None]:
        self.lines.append(f"s.{method}({', '.join(arguments)})")
        try:
            yield
        except Exception as error:
            error.add_note(f"To reproduce it:\n\n{self.script()}\n")
            raise

    def _take(self, step: StepResult) -> StepResult:
        for output in step:
            if output.prompt is not None:  # only streams are given text
                continue
            assert output.request_id in self._expected, f"{output.request_id!r} was reported after its end"
            holders = self._expected[output.request_id]
            compare(output, holders[0])
            holders[0].latest = output
            if output.finished:
                self._judge(output, holders.popleft())
            if not holders:
                del self._expected[output.request_id]
        endings = [event.request_id for event in step.events if event.kind == "finished"]
        finished = [output.request_id for output in step if output.finished]
        assert endings == finished, "events and outputs disagree"
        self.checked.update(_happenings(step))
        return step

    def _judge(self, output: RequestOutput, expected: Expected) -> None:
        """Check a last output against the dense pass, if the model has one, and count what it tested."""
        judges = ["solo"] if expected.comparable else []
        if self.engine.model is not None and not expected.job.params.kv_compression:
            from tpullm.testing.dense import dense_judge  # this imports JAX, which the toy does without

            if (judge := dense_judge(replace(self._solo, weights=0))) and judge.check(output, expected):
                judges.append("dense")
        if judges and any(sample.finish_reason in ("stop", "length") for sample in output.outputs):
            self.checked.update([*judges, *expected.features(output)])


def paged_sites(engine: Engine) -> list[str]:
    """List the sites that this engine's requests can capture and edit."""
    model = engine.core.model
    sites = model.site_tracer.sites if model.site_tracer and not model.fixed_programs else ()
    return [site for site in sites if not site.endswith((*PAIRWISE, EXPERTS))]


def free_programs() -> None:
    """Drop earlier setups' models. A CPU program takes dozens of memory maps, and Linux allows 65,530."""
    from tpullm.testing.dense import dense_judge  # this imports JAX, which the toy does without

    load_once.cache_clear()
    dense_judge.cache_clear()
    gc.collect()


def has_too_many_programs() -> bool:
    """Tell whether this process is nearing Linux's limit, as one setup of a hybrid model on XLA can."""
    maps = Path("/proc/self/maps")
    return maps.exists() and maps.read_bytes().count(b"\n") > _MOST_MEMORY_MAPS


def _happenings(step: StepResult) -> Iterator[str]:
    """Name a step's events with and without their reasons, its transfers, and the replicas that ran."""
    for event in step.events:
        yield event.kind
        if event.reason:
            yield f"{event.kind}: {event.reason}"
    for transfer in step.plan.transfers:
        yield f"{transfer.kind}: {'state' if transfer.is_state else 'block'}"
    yield from {f"replica {row.replica}" for row in step.plan.rows}


def _keywords(**values: object) -> list[str]:
    return [f"{name}={_source(value)}" for name, value in values.items() if value is not None]


def _source(value: object) -> str:
    """Write Python for a value, as near as can be guessed for an object with no repr of its own."""
    return f"{type(value).__name__}()" if type(value).__repr__ is object.__repr__ else repr(value)
