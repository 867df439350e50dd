"""The three decisions that a user may replace."""

from dataclasses import dataclass

from tpullm.config import EngineConfig
from tpullm.engine.routing import RoutingPolicy, check_routing
from tpullm.errors import ConfigError
from tpullm.sched.eviction import EvictionPolicy, check_eviction
from tpullm.sched.policies import Policy, check_policy, drops_blocks


@dataclass(frozen=True)
class Policies:
    """Each is the name of a built-in policy, or a user's object."""

    scheduling: str | Policy
    eviction: str | EvictionPolicy
    routing: str | RoutingPolicy

    def check(self, config: EngineConfig) -> None:
        check_policy(self.scheduling)
        check_eviction(self.eviction)
        check_routing(self.routing)
        config.refuse_steps_with("a policy that has drop_blocks", drops_blocks(self.scheduling))
        if self.eviction != "lru" and not config.enable_prefix_caching:
            raise ConfigError("prefix_eviction would do nothing with enable_prefix_caching=False")
        if self.routing != "prefix" and config.data_parallel_size == 1:
            raise ConfigError("routing_policy chooses between replicas, and this engine has only one")
