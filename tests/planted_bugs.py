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
    "window freed too soon",
    "wrong draft accepted",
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
        "size, sample.num_computed // size)",
        "size, min(sample.num_tokens // size, len(row.block_ids)))",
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
    "slot off by one": ("ragged.py", "* block_size + offset", "* block_size + (offset + 1) % block_size"),
    "stale table after preemption": (
        "sched/scheduler.py",
        "            self.remove(sample)\n            self.add(sample)",
        "            old = sample.tables; self.remove(sample); self.add(sample); sample.tables = old",
    ),
    "hit skips prompt logprobs": (
        "sched/planner.py",
        "min(sample.first_owed, sample.first_untapped)",
        "min(sample.num_tokens - 1, sample.first_untapped)",
    ),
    "hit skips hidden states": (
        "sched/planner.py",
        "min(sample.first_owed, sample.first_untapped)",
        "sample.first_owed",
    ),
    "hash ignores the picture": ("sched/blocks.py", ".tobytes() + contents)", ".tobytes())"),
    "hash ignores the adapter": ("sched/blocks.py", "order.adapter and order.adapter.key", "None"),
    "chunk restarts its picture": ("batching.py", "max(0, row.start - span.start)", "0"),
    "new weights keep the cache": (
        "core.py",
        "self.scheduler.restart(self.ledger.live_samples())\n        self._end()",
        "self._end()",
    ),
    "admission ignores the budget": (
        "sched/planner.py",
        "(end := self._reach(sample, start))",
        "(end := sample.num_tokens)",
    ),
    "output outgrows the pool": ("intake.py", "limits.capacity + 1 - length", "limits.capacity + 2 - length"),
    "window freed too soon": (
        "sched/scheduler.py",
        "group.first_visible(sample.num_computed)",
        "group.first_visible(sample.num_tokens)",
    ),
    "NaN blocks stay cached": ("sched/scheduler.py", "if sample in corrupt:", "if False:"),
    "bad id appended": (
        "results.py",
        "(tokens >= vocabulary.num_tokens)",
        "(tokens > vocabulary.num_tokens)",
    ),
    "lost pool goes unnoticed": (
        "core.py",
        "if not lost and not self._unfinished:",
        "if not self._unfinished:",
    ),
    "abort not reported": (
        "ledger.py",
        "            self.outbox[request] = None\n            for sample",
        "            for sample",
    ),
    "wrong draft accepted": ("ledger.py", "return  # the draft was wrong", "pass  # the draft was wrong"),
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
