"""Two processes on loopback, each with two of the model's four devices."""

import json
import os
import socket
import subprocess
import sys

import pytest

from tests.helpers import greedy
from tpullm import Engine, SamplingParams

SCRIPT = """
import json, os, sys, jax, tpullm
from tpullm import SamplingParams

address, host, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.distributed.initialize(
    address, 2, host, cluster_detection_method="deactivate", coordinator_bind_address=address
)
engine = tpullm.Engine(folder, tensor_parallel_size=4, max_num_batched_tokens=2, max_model_len=40)
processed = SamplingParams(temperature=0, max_tokens=4, logits_processors=[lambda _, x: x])
params = [processed, SamplingParams(max_tokens=4)]
report = [output.outputs[0].token_ids for output in engine.generate([[5, 6, 7], [8]], params)]

def failure(prompt):
    try:
        engine.generate(prompt, params[0])
    except tpullm.LockstepError as error:
        return str(error)

report.append(failure([5, host]))
if host == 0:
    os.environ["TPULLM_LOCKSTEP_TIMEOUT"] = "1"
    report.append(failure([5]))
print(json.dumps(report))
"""


@pytest.mark.slow
def test_hosts_agree_with_one_device_and_a_divergence_is_an_error(tiny_llama):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT, address, host, tiny_llama], env=environment, stdout=subprocess.PIPE
        )
        for host in "01"
    ]
    try:
        first, second = (json.loads(host.communicate(timeout=240)[0].splitlines()[-1]) for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    alone = Engine(tiny_llama, max_num_batched_tokens=2, max_model_len=40)
    outputs = alone.generate([[5, 6, 7], [8]], [greedy(), SamplingParams(max_tokens=4)])
    assert first[:2] == second[:2] == [output.outputs[0].token_ids for output in outputs]
    assert first[2] == second[2] and "the hosts have diverged" in first[2]
    assert "host 1 did not join this one" in first[3]
