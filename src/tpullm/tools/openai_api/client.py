"""`tpullm.openai_client`. It imports the `openai` package only when it is called."""

from collections.abc import MutableMapping
from typing import Any

from tpullm.base.arguments import config_check as check
from tpullm.base.extras import needing_extra
from tpullm.engine.engine import Engine
from tpullm.outputs import RequestOutput
from tpullm.params import SamplingParams


def openai_client(
    engine: Engine,
    *,
    asynchronous: bool = False,
    sampling_params: SamplingParams | None = None,
    outputs: MutableMapping[str, list[RequestOutput]] | None = None,
) -> Any:
    """Return an `openai.OpenAI`, or an `openai.AsyncOpenAI`, that this engine answers with no socket.

    `sampling_params` has the settings that a call leaves out. `outputs` is given each finished call's
    outputs, with their ids and logprobs, under the id of its response. See docs/openai.md.
    """
    if not isinstance(engine, Engine):
        raise check.refuse("engine", engine, "an Engine")
    if not isinstance(sampling_params, SamplingParams | None):
        raise check.refuse("sampling_params", sampling_params, "a SamplingParams or None")
    if not isinstance(outputs, MutableMapping | None):
        raise check.refuse("outputs", outputs, "a dict, which gets each call's outputs")
    with needing_extra("serve", "openai_client"):
        from tpullm.tools.openai_api.transport import new_client
    from tpullm.tools.openai_api.service import ANY_MODEL, Service

    service = Service(engine, engine.config.model or ANY_MODEL, sampling_params, outputs)
    return new_client(engine, service, check.flag("asynchronous", asynchronous))
