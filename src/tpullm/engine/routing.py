"""Asks a user's policy which replica takes a request. The default's rules are in router.py."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from tpullm.base.arguments import config_check
from tpullm.sched.request import Request
from tpullm.sched.scheduler import Scheduler
from tpullm.sched.state import RequestView
from tpullm.sched.user_calls import calling, is_index_below, policy_error


@dataclass(frozen=True, slots=True)
class ReplicaView:
    index: int
    num_running: int
    num_waiting: int
    num_free_blocks: int
    num_cached_tokens: int
    """The hit that the request would have there now."""


@runtime_checkable
class RoutingPolicy(Protocol):
    """A user's choice of replica. It is asked once for each request, so it may keep state."""

    def route(self, request: RequestView, replicas: Sequence[ReplicaView]) -> int:
        """Return the index of a replica."""


def check_routing(policy: object) -> None:
    if not isinstance(policy, RoutingPolicy) or isinstance(policy, type):
        name = "routing_policy, unless it is an object with route(),"
        config_check.choice(name, policy, ["prefix", "round_robin"])


def round_robin(num_replicas: int, request: Request) -> int:
    return request.arrival % num_replicas


def ask_route(policy: RoutingPolicy, schedulers: Sequence[Scheduler], request: Request) -> int:
    sample = request.samples[0]
    schedulers[0].names_of(sample)  # so that it is hashed once for all the replicas
    replicas = [
        ReplicaView(index, len(s.running), len(s.waiting), s.pool.num_free, s.num_cached_tokens(sample))
        for index, s in enumerate(schedulers)
    ]
    with calling(policy, "route"):
        index = policy.route(RequestView.of(sample), replicas)
    if not is_index_below(index, len(schedulers)):
        fault = f"must return an index below {len(schedulers)}, got {reprlib.repr(index)}"
        raise policy_error(policy, "route", fault)
    return int(index)
