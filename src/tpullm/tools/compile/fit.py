"""Will it fit? Compiles an engine's real programs for an accelerator that is only described."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from tpullm.errors import CheckpointError, ConfigError, TpullmError
from tpullm.tools.compile.reports import (
    LIBTPU_VARIABLE,
    Collective,
    CompileReport,
    DecodeStep,
    GpuReport,
    KernelUse,
    StepCost,
)

COMPILE_ONLY_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v6e-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
"""Without these, libtpu asks the cloud's metadata server which TPU it is on."""


def compile_for_tpu(model: str | os.PathLike[str], tpu: str, **engine_options: object) -> CompileReport:
    """Compile `model`'s smallest and largest steps, sampling included, for a topology such as "v6e:2x4".

    It needs config.json alone. Without libtpu, installed or in the folder that TPULLM_LIBTPU names, the
    programs are only lowered, and the report's `compiled` is false. The model is split over all the
    devices unless `tensor_parallel_size` says otherwise. A model that does not fit raises ConfigError.
    """
    answer = _run_job("tpu", tpu, model, engine_options)
    answer["collectives"] = [Collective(**entry) for entry in answer["collectives"]]
    answer["steps"] = [StepCost(**entry) for entry in answer["steps"]]
    return CompileReport(**answer)


def compile_for_gpu(model: str | os.PathLike[str], gpu: str, **engine_options: object) -> GpuReport:
    """Compile `model`'s smallest and largest steps, sampling included, for a card such as "h100".

    It needs config.json and the `cuda` extra, and no card. A model that does not fit raises ConfigError.
    """
    answer = _run_job("gpu", gpu, model, engine_options)
    answer["decode"] = DecodeStep(**answer["decode"])
    answer["kernel_uses"] = [KernelUse(**entry) for entry in answer["kernel_uses"]]
    return GpuReport(**answer)


def _run_job(
    platform: str, target: str, model: str | os.PathLike[str], options: Mapping[str, object]
) -> dict[str, Any]:
    """The compilers read their settings when JAX starts, so they get a process of their own."""
    try:
        job = json.dumps([platform, target, os.fspath(model), options])
    except TypeError as error:
        raise ConfigError(
            f"compile_for_{platform} takes a path or hub id, and options that are plain values: {error}"
        ) from None
    paths = os.pathsep.join(filter(None, map(os.environ.get, (LIBTPU_VARIABLE, "PYTHONPATH"))))
    environment = {
        **os.environ,
        **COMPILE_ONLY_ENVIRONMENT,
        "PYTHONPATH": paths,
        "JAX_ENABLE_COMPILATION_CACHE": "0",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # no chip is opened, so its lock file guards nothing
    }
    command = [sys.executable, "-P", "-m", "tpullm.tools.compile.job", job]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise TpullmError(f"lowering or compiling for {target} failed:\n{done.stderr[-4000:]}")
    answer = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise (CheckpointError if answer["error"] == "CheckpointError" else ConfigError)(answer["message"])
    return answer
