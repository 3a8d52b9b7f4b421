"""What the monitor can see of the other roles, through their groups: whether they run, and how far behind they are."""

import logging
import time
from dataclasses import dataclass, replace

from aiokafka.errors import GroupAuthorizationFailedError

from calibrant_models.errors import UserError
from calibrant_stream.config import Role
from calibrant_stream.kafka.backlog import Backlog, Lag
from calibrant_stream.kafka.clients import TRANSIENT_ERRORS
from calibrant_stream.kafka.cluster import Cluster
from calibrant_stream.kafka.topics import INPUTS, MissingTopics, prepare_topics

log = logging.getLogger(__name__)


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
        except TRANSIENT_ERRORS as error:
            self.state = replace(before, lag=None, unknown_because=f"Kafka does not say: {error!r}.")
        except MissingTopics:  # as at a first start, so it is not logged
            self.state = RoleState(unknown_because="Its topic does not exist yet.")
            return
        except UserError as lack:
            self.state = RoleState(unknown_because=str(lack))
        else:
            self.state = RoleState(
                lag, None if running else before.stopped_since or time.time(), running or before.seen_running
            )
        if (reason := self.state.unknown_because) and not before.unknown_because:
            log.warning("The %s's backlog and gaps cannot be seen. %s", self.role, reason)
