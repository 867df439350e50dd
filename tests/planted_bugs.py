"""Shows that the harness can fail: `python -m tests.planted_bugs [--quick | NAME...]`.

Each bug is planted in a copy of the package. The harness must find it and shrink it to a short script,
and that script must fail on the copy and pass on the real package.
"""

import importlib.util
import os
import platform
import runpy
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tpullm
from tests.testing.checkpoints import PLAIN, write_checkpoint
from tpullm.testing import DropOddBlocks

ROOT = Path(__file__).parents[1]
WRITING = threading.Lock()
MAX_OPERATIONS = 10
QUICK = ["leaked reference", "hash published early", "slot off by one"]

# name: (file, text, its replacement)
BUGS = {
    "leaked reference": (
        "sched/scheduler.py",
        "self.pool.release(blocks_in(sample.tables))",
        "self.pool.release(blocks_in(sample.tables)[1:])",
    ),
    "hit not held": ("sched/scheduler.py", "self.pool.hold(hits)", "pass"),
    "hash published early": (
        "sched/scheduler.py",
        "size, sample.num_computed // size\n",
        "size, min(sample.num_tokens // size, len(row.block_ids))\n",
    ),
    "hash ignores the prefix": ("sched/request.py", ".tobytes() + prefix)", ".tobytes())"),
    "eviction leaves the index": (
        "sched/blocks.py",
        "del self.block_of[self.key_of.pop(block)]",
        "self.key_of.pop(block)",
    ),
    "hit on a block just evicted": ("sched/blocks.py", " or block in self._overwritten", ""),
    "slot off by one": (
        "batch/inputs.py",
        "* block_size + offset",
        "* block_size + (offset + 1) % block_size",
    ),
    "stale table after preemption": (
        "sched/scheduler.py",
        "            self._dequeue(sample)\n        for sample in decision.made_way",
        "            old = sample.tables; self._dequeue(sample); sample.tables = old\n"
        "        for sample in decision.made_way",
    ),
    "hit skips prompt logprobs": (
        "sched/planner.py",
        "min(sample.first_logits_position, sample.captures.end,",
        "min(sample.num_tokens - 1, sample.captures.end,",
    ),
    "hit skips hidden states": (
        "sched/planner.py",
        "min(sample.first_logits_position, sample.captures.end,",
        "min(sample.first_logits_position,",
    ),
    "hash ignores the picture": (
        "sched/request.py",
        "*settings, text, prefix = self",
        "*settings, text, prefix = self._replace(picture=[])",
    ),
    "hash ignores the adapter": (
        "sched/request.py",
        "*settings, text, prefix = self",
        "*settings, text, prefix = self._replace(adapter=None)",
    ),
    "chunk restarts its picture": ("engine/batching.py", "max(0, row.row.start - span.start)", "0"),
    "new weights keep the cache": ("engine/core.py", "scheduler.restart(self.samples())", "pass"),
    "kept KV offered to new requests": (
        "sched/request.py",
        "[(first, version) for first, version in self.kv_versions if first < end]",
        "[]",
    ),
    "fork loses its pictures' positions": ("engine/forks.py", "old.spans, old.positions", "old.spans"),
    "fork computes everything again": ("engine/forks.py", "core.add(request, parent)", "core.add(request)"),
    "admission ignores the budget": (
        "sched/planner.py",
        "(end := self._furthest_end(sample, row)) == row.start",
        "(end := sample.num_tokens) == row.start",
    ),
    "output outgrows the pool": (
        "engine/validation.py",
        "capacity + 1 - length",
        "capacity + 2 - length",
    ),
    "window freed too soon": (
        "sched/caches.py",
        "first_block(sample.num_computed",
        "first_block(sample.num_tokens",
    ),
    "block of another pool": ("sched/cache_kind.py", "allocate(group.pool, ", "allocate(0, "),
    "NaN blocks stay cached": ("sched/scheduler.py", "if sample in corrupt:", "if False:"),
    "bad id appended": (
        "batch/results.py",
        "0 <= token < num_tokens",
        "0 <= token <= num_tokens",
    ),
    "lost pool goes unnoticed": ("engine/core.py", "if executor.pool_lost() and all(", "if False and all("),
    "a replica keeps the old weights": (
        "engine/core.py",
        "store.install(weights)",
        "self.model.weight_stores[0].install(weights)",
    ),
    "abort not reported": (
        "engine/ledger.py",
        "            self.outbox.requests[sample.request] = None\n",
        "",
    ),
    "wrong draft accepted": (
        "engine/ledger.py",
        "return  # the draft was wrong",
        "pass  # the draft was wrong",
    ),
    "hit without its state": ("sched/recurrent.py", "        if not row.start:\n", "        if True:\n"),
    "state advanced by a rejected draft": (
        "batch/inputs.py",
        "(len(row.token_ids) - row.num_drafts, *row.state)",
        "(len(row.token_ids), *row.state)",
    ),
    # The executor's own fault, which no invariant can see.
    "state slot reused without clearing": (
        "testing/toy_model.py",
        "np.where(source < 0, np.uint64(0), slots[source])",
        "slots[np.where(source < 0, target, source)]",
    ),
    "fork takes an overwritten block": ("sched/blocks.py", "self.claims.pop(block, None)", "pass"),
    "fork's block is not copied": (
        "testing/toy_model.py",
        "self.pages[:, target] = self.pages[:, source]",
        "pass",
    ),
    "window counts closed-up positions": (
        "batch/inputs.py",
        "first = mask.first_visible(self.text_positions)",
        "return mask.first_visible(self.positions)",
    ),
    "a page is not loaded": ("testing/toy_model.py", "self._page(transfer)[:] = page", "pass"),
    "the tier outgrows its bound": ("sched/host_tier.py", "> self._limits.offload_bytes", "> 2**30"),
    "compressed KV is cached": ("batch/plan.py", " and self.kept_from is None", ""),
    "a row passes a compression": ("sched/compressed.py", "if points else end", "if False else end"),
    "entries that were not kept are seen": ("batch/inputs.py", "(row.kept_from or 0) % block_size", "0"),
    "snapshot overwritten": ("sched/recurrent.py", "self.slots.forget([target])", "pass"),
    "drafts move the grammar": ("engine/batching.py", "matcher.rollback(len(drafts))", "pass"),
    "penalties ignore drafts": ("engine/batching.py", "+ list(drafts[:ahead])", "+ []"),
    "drafts reuse a random key": (
        "engine/batching.py",
        "len(sample.output_ids) + ahead",
        "len(sample.output_ids)",
    ),
}

SPLIT, XLA = {"tensor_parallel_size": 2}, {"kernels": "xla"}

# name: (file, text, its replacement, the tiny model's family, options besides PLAIN)
DEVICE_BUGS = {
    "head keeps the old weights": (
        "executor/executor.py",
        "self.arguments.deltas, self.arguments.lora_groups)",
        "self.arguments.deltas, self.arguments.lora_groups)._replace(weights=FlatWeights.of("
        "split, self.arguments.deltas)._replace(ends=self.arguments.weights.ends))",
        "llama",
        {"data_parallel_size": 2},
    ),
    "adapters take each other's slots": (
        "executor/adapters.py",
        "[slots[adapter.key] for adapter in adapters]",
        "sorted(slots.values())",
        "llama",
        {"max_loras": 2},
    ),
    "dropped blocks shift positions": (
        "executor/device_inputs.py",
        "batch.positions[tokens]",
        "batch.groups[0].positions[tokens]",
        "llama",
        {"scheduling_policy": DropOddBlocks()},
    ),
    "a picture's features are reversed": (
        "executor/device_inputs.py",
        "features[:, overlap(span, insert.tokens)]",
        "features[:, overlap(span, insert.tokens)][:, ::-1]",
        "qwen3_vl",
        {},
    ),
    "a head's captures displace a request's": (
        "executor/interventions.py",
        "for site in self._values])",
        "for site in [*self._kept, *self._values][: len(self._values)]])",
        "llama",
        {"drafts": "eagle3"},
    ),
    "functions are told rows for positions": (
        "executor/interventions.py",
        "positions[sources]",
        "sources",
        "llama",
        {},
    ),
    "an edit inside a layer is dropped": (
        "executor/forward.py",
        "if edit := hooks.edits.get(site_name(index, kind)):",
        "if kind != 'z' and (edit := hooks.edits.get(site_name(index, kind))):",
        "llama",
        {},
    ),
    "entropy follows the masks": (
        "executor/sampler.py",
        "self.entropy(scored)",
        "self.entropy(logits)",
        "llama",
        {},
    ),
    "choices ignore the cuts": (
        "executor/sampler.py",
        "self.permitted(cut)",
        "self.permitted(logits)",
        "llama",
        {},
    ),
    "later steps reuse a random key": (
        "executor/loop.py",
        "counters + state.step",
        "counters + 1",
        "llama",
        {"num_scheduler_steps": 3},
    ),
    "every device has the first tokens": (
        "layers/embedding.py",
        "token_ids - jax.lax.axis_index(TENSOR) * num_local",
        "token_ids",
        "llama",
        SPLIT,
    ),
    "every device takes the first share of an edit": (
        "layers/sites.py",
        "jax.lax.axis_index(TENSOR) * old.shape[1]",
        "0",
        "llama",
        SPLIT,
    ),
    "all tokens get the first one's adapter": (
        "layers/lora.py",
        "-1), slots)\n    return y.reshape",
        "-1), slots[:1].repeat(len(x)))\n    return y.reshape",
        "llama",
        {"max_loras": 1, "quantization": "int8"},
    ),
    "experts answer other tokens": (
        "kernels/xla/grouped.py",
        "[jnp.argsort(order)]",
        "[order]",
        "gpt_oss",
        {},
    ),
    "a chunk's tokens see their future": (
        "kernels/xla/attention.py",
        "jnp.minimum(stop, self.last_visible[tokens].repeat(spec.group, axis=1) + 1)",
        "stop + 0 * low",
        "llama",
        XLA,
    ),
    "a bias reaches another device's tokens": (
        "kernels/xla/sampling_ops.py",
        "entries.token_ids - self.vocab(logits).start",
        "entries.token_ids",
        "llama",
        SPLIT | XLA,
    ),
    "a new sample inherits a state": (
        "kernels/xla/recurrent.py",
        "jnp.where((slots == NO_BLOCK)[..., None, None, None], 0, array[slots])",
        "array[jnp.maximum(slots, 0)]",
        "qwen3_5_text",
        XLA,
    ),
    "a convolution keeps its drafts": (
        "kernels/xla/recurrent.py",
        "kept - back + i",
        "count - back + i",
        "lfm2",
        XLA | {"drafts": "bad"},
    ),
    "Mamba forgets nothing across chunks": (
        "kernels/xla/head_rules.py",
        "jnp.exp(log_decay.sum()) * state + _dot(k.T, v * to_end)",
        "state + _dot(k.T, v * to_end)",
        "granitemoehybrid",
        XLA,
    ),
    "a KDA decode has one decay a head": (
        "kernels/xla/head_rules.py",
        "state * jnp.exp(log_decay.T)",
        "state * jnp.exp(log_decay.mean())",
        "kimi_linear",
        XLA,
    ),
    "native Mamba keeps its drafts": (
        "kernels/cpu/csrc/simd/mamba.h",
        "offset + 1 != row_.kept",
        "offset + 1 != row_.count",
        "nemotron_h",
        {"drafts": "mtp"},
    ),
    "an indexer sees its chunk's future": (
        "kernels/xla/indexed.py",
        "< lengths[:, None]",
        "< lengths.max(keepdims=True)[:, None]",
        "glm_moe_dsa",
        {},
    ),
    "a later tile of keys wins a tie": (
        "kernels/xla/indexed.py",
        "kept.followed_by(_Ranking.of(queries, weights, keys, slots))",
        "_Ranking.of(queries, weights, keys, slots).followed_by(kept)",
        "glm_moe_dsa",
        {},
    ),
    "layers share the first selection": (
        "executor/forward.py",
        "if selection is not None:",
        "if self.selection is None:",
        "glm_moe_dsa",
        {},
    ),
    "native window one token short": (
        "kernels/cpu/csrc/attention.cc",
        "const Size first = first_visible[token];",
        "const Size first = least(position, first_visible[token] + (first_visible[token] > 0));",
        "gpt_oss",
        {},
    ),
}

ON_DEVICE = "from tests import compiling; compiling.optimize(False)\n"
HUNT = """
from tpullm.testing import *
from tpullm.testing import check_engine
try:
    {search}
except Exception as error:
    print(next(note for note in error.__notes__ if note.startswith("To reproduce")).partition("\\n")[2])
"""


def python(code, package_parent):
    path = os.pathsep.join([str(package_parent), str(ROOT)])
    environment = {**os.environ, "PYTHONPATH": path, "TQDM_DISABLE": "1"}
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False
    )


def search_on_device(folder, family, options):
    """The call that hunts on a tiny checkpoint. The options are fixed so that little has to compile."""
    with WRITING:
        model, heads = write_checkpoint(folder, family)
    wanted = options.get("drafts")
    drafts = next((head for head in heads if head["method"] == wanted), wanted)
    return f"check_engine({model!r}, max_examples=100, **{PLAIN | options | {'drafts': drafts}!r})"


def build_kernels(package):
    toolchain, jaxlib = (
        runpy.run_path(package / "kernels/cpu/toolchain.py"),
        importlib.util.find_spec("jaxlib"),
    )
    (library,), door = package.glob("kernels/cpu/_kernels*"), toolchain["SOURCES"] / "xla.cc"
    flags = ["-shared", "-isystem", str(Path(jaxlib.origin).parent / "include")]
    toolchain["build"](["c++"], platform.machine(), door, flags, package.parent / "objects", library)


def hunt(name):
    """Why the harness failed the trial, or None."""
    file, text, replacement, *on_device = (BUGS | DEVICE_BUGS)[name]
    package, start = Path(tpullm.__file__).parent, time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(package, Path(folder) / "tpullm")
        if text not in (copy / file).read_text():
            return f"{name}: {file} no longer has {text!r}"
        (copy / file).write_text((copy / file).read_text().replace(text, replacement))
        if "csrc" in file:
            build_kernels(copy)
        search = (
            search_on_device(Path(folder), *on_device) if on_device else "check_engine(max_examples=5000)"
        )
        opening = ON_DEVICE if on_device else ""
        found = python(opening + HUNT.format(search=search), copy.parent)
        if not (script := found.stdout).strip():
            return f"{name}: not found\n{found.stderr[-2000:]}"
        fails_with, fails_without = (
            python(opening + script, own.parent).returncode for own in (copy, package)
        )
        if not fails_with or fails_without:
            return f"{name}: this script does not tell the bug from the real package\n{script}"
    operations = sum(line.startswith("s.") for line in script.splitlines())
    print(f"{name:46} found in {time.monotonic() - start:3.0f} s, {operations} operations", flush=True)
    return None if operations <= MAX_OPERATIONS else f"{name}: too long\n{script}"


if __name__ == "__main__":
    names = QUICK if sys.argv[1:] == ["--quick"] else sys.argv[1:] or [*BUGS, *DEVICE_BUGS]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = list(filter(None, pool.map(hunt, names)))
    print(*failures, f"{len(names) - len(failures)} passed, {len(failures)} failed", sep="\n")
    sys.exit(bool(failures))
