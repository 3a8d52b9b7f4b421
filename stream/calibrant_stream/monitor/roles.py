"""What the monitor can see of the other roles, through their groups: whether they run, and how far behind they are."""

import time
from dataclasses import dataclass

from aiokafka.errors import GroupAuthorizationFailedError

from calibrant_models.errors import UserError
from calibrant_stream.config import Role
from calibrant_stream.kafka.backlog import Backlog, Lag
from calibrant_stream.kafka.cluster import Cluster
from calibrant_stream.kafka.topics import INPUTS, prepare_topics


@dataclass(frozen=True)
class RoleState:
    lag: Lag | None = None
    stopped_since: float | None = None  # when the monitor first saw its group empty
    seen_running: bool = False
    unknown_because: str | None = None


class RoleWatch:
    def __init__(self, role: Role) -> None:
        self.role, self.state, self._backlog = role, RoleState(), Backlog(role)

    async def update(self, cluster: Cluster) -> None:
        group, before = cluster.kafka.group(self.role), self.state
        try:
            running = await cluster.has_members(group)
            topics = await prepare_topics(cluster, dict.fromkeys(INPUTS[self.role], "Describe"), create=False)
            lag = await self._backlog.measure(cluster, topics)
        except GroupAuthorizationFailedError:
            self.state = RoleState(unknown_because=f"The monitor lacks the permission Describe on group {group}.")
        except UserError as lack:
            self.state = RoleState(unknown_because=str(lack))
        else:
            self.state = RoleState(
                lag, None if running else before.stopped_since or time.time(), running or before.seen_running
            )
