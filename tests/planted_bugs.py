"""Shows that the harness can fail: `python tests/planted_bugs.py [--quick | NAME...]`.

Each bug is planted in a copy of the package. The harness must find it and shrink it to a short script,
and that script must fail on the copy and pass on the real package.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tpullm

MAX_OPERATIONS = 10
QUICK = [
    "leaked reference",
    "hash published early",
    "slot off by one",
    "stale table after preemption",
    "hit without its state",
    "state slot reused without clearing",
]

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
    "hash ignores the prefix": (
        "sched/blocks.py",
        "sha256(parent + array(",
        "sha256(array(",
    ),
    "eviction leaves the index": (
        "sched/blocks.py",
        "del self.block_of[self.key_of.pop(block)]",
        "self.key_of.pop(block)",
    ),
    "hit on a block just evicted": ("sched/blocks.py", " or block in self._overwritten", ""),
    "slot off by one": (
        "boundary/ragged.py",
        "* block_size + offset",
        "* block_size + (offset + 1) % block_size",
    ),
    "stale table after preemption": (
        "sched/scheduler.py",
        "            self.remove(sample)\n            self.add(sample)",
        "            old = sample.tables; self.remove(sample); self.add(sample); sample.tables = old",
    ),
    "hit skips prompt logprobs": (
        "sched/planner.py",
        "min(sample.first_owed, sample.captures.end)",
        "min(sample.num_tokens - 1, sample.captures.end)",
    ),
    "hit skips hidden states": (
        "sched/planner.py",
        "min(sample.first_owed, sample.captures.end)",
        "sample.first_owed",
    ),
    "hash ignores the picture": ("sched/blocks.py", ".tobytes() + contents)", ".tobytes())"),
    "hash ignores the adapter": ("sched/blocks.py", "spec.adapter and spec.adapter.key", "None"),
    "chunk restarts its picture": ("core/batching.py", "max(0, row.start - span.start)", "0"),
    "new weights keep the cache": (
        "core/step.py",
        "lambda replica: replica.scheduler.restart(replica.samples())",
        "lambda replica: None",
    ),
    "kept KV offered to new requests": ("sched/scheduler.py", "self._epoch += 1", "pass"),
    "fork loses its pictures' positions": ("core/forks.py", "old.spans, old.positions", "old.spans"),
    "fork computes everything again": ("core/forks.py", "core.add(request, parent)", "core.add(request)"),
    "admission ignores the budget": (
        "sched/planner.py",
        "(end := self._reach(sample, start, parting, tables))",
        "(end := sample.num_tokens)",
    ),
    "output outgrows the pool": (
        "core/intake.py",
        "limits.capacity + 1 - length",
        "limits.capacity + 2 - length",
    ),
    "window freed too soon": (
        "sched/scheduler.py",
        "group.first_block(sample.num_computed",
        "group.first_block(sample.num_tokens",
    ),
    "block of another pool": ("sched/planner.py", "allocate(group.pool, ", "allocate(0, "),
    "NaN blocks stay cached": ("sched/scheduler.py", "if sample in corrupt:", "if False:"),
    "bad id appended": (
        "boundary/results.py",
        "(tokens >= vocabulary.num_tokens)",
        "(tokens > vocabulary.num_tokens)",
    ),
    "lost pool goes unnoticed": (
        "core/replica.py",
        "if not lost and not self.unfinished:",
        "if not self.unfinished:",
    ),
    "a replica keeps the old weights": ("core/step.py", "store.install(own)", "stores[0].install(own)"),
    "abort not reported": (
        "core/ledger.py",
        "            self.outbox[request] = None\n            for sample",
        "            for sample",
    ),
    "wrong draft accepted": (
        "core/ledger.py",
        "return  # the draft was wrong",
        "pass  # the draft was wrong",
    ),
    "hit without its state": (
        "sched/recurrent.py",
        "        if hits:\n",
        "        if False:\n",
    ),
    "state advanced by a rejected draft": (
        "boundary/executor.py",
        "(row.kept_end - row.start, *row.state)",
        "(row.end - row.start, *row.state)",
    ),
    # The executor's own fault, which no invariant can see.
    "state slot reused without clearing": (
        "testing/toy_model.py",
        "np.where(source < 0, np.uint64(0), slots[source])",
        "slots[np.where(source < 0, target, source)]",
    ),
    "snapshot overwritten": ("sched/recurrent.py", "self.slots.forget([slots.target])", "pass"),
    "drafts move the grammar": ("sampling/sampler.py", "matcher.rollback(len(drafts))", "pass"),
    "penalties ignore drafts": ("sampling/sampler.py", "+ list(drafts[:ahead])", "+ []"),
    "drafts reuse a random key": (
        "sampling/sampler.py",
        "len(sample.output_ids) + ahead",
        "len(sample.output_ids)",
    ),
}

HUNT = """
from tpullm.testing import check_engine
try:
    check_engine(max_examples=5000)
except Exception as error:
    print(next(note for note in error.__notes__ if note.startswith("To reproduce")).partition("\\n")[2])
"""


def python(code, package_parent):
    environment = {**os.environ, "PYTHONPATH": str(package_parent), "TQDM_DISABLE": "1"}
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False
    )


def hunt(name):
    """Why the harness failed the trial, or None."""
    (file, text, replacement), package, start = BUGS[name], Path(tpullm.__file__).parent, time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        target = shutil.copytree(package, Path(folder) / "tpullm") / file
        if text not in target.read_text():
            return f"{name}: {file} no longer has {text!r}"
        target.write_text(target.read_text().replace(text, replacement))
        found = python(HUNT, folder)
        if not found.stdout.strip():
            return f"{name}: not found\n{found.stderr[-2000:]}"
        script = found.stdout
        if python(script, folder).returncode == 0 or python(script, package.parent).returncode != 0:
            return f"{name}: this script does not tell the bug from the real package\n{script}"
    operations = sum(line.startswith("s.") for line in script.splitlines())
    print(f"{name:32} found in {time.monotonic() - start:3.0f} s, {operations} operations", flush=True)
    return None if operations <= MAX_OPERATIONS else f"{name}: too long\n{script}"


if __name__ == "__main__":
    names = QUICK if sys.argv[1:] == ["--quick"] else sys.argv[1:] or list(BUGS)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = list(filter(None, pool.map(hunt, names)))
    print(*failures, f"{len(names) - len(failures)} passed, {len(failures)} failed", sep="\n")
    sys.exit(bool(failures))
