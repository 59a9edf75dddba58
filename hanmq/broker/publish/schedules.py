"""Publishes each schedule's message: one for a tick, and one for all the ticks that were missed.

A schedule is a producer whose messages are numbered by the second, so the time up to which it has fired is
stored in the commit that stores its message.
"""

import asyncio
from math import inf

from hanmq.broker.persist.producers import producer_key
from hanmq.broker.publish.intake import Intake
from hanmq.broker.publish.receipts import Line
from hanmq.broker.queues.services import Services
from hanmq.broker.topology.catalogue import Catalogue
from hanmq.config import ConfigError, ScheduleConfig
from hanmq.core.access import Grant
from hanmq.core.cron import next_tick
from hanmq.log import log
from hanmq.protocol.batch import Batch
from hanmq.protocol.content import encode_content, encode_json
from hanmq.protocol.errors import Refused
from hanmq.protocol.limits import fault_in
from hanmq.protocol.messages import Confirm, Publish

_LONGEST_SLEEP = 1.0
"""So that it follows a wall clock that jumps."""
_RETRY_DELAY, _LOG_PERIOD = 1.0, 60.0


class Schedules:
    def __init__(self, services: Services, intake: Intake, catalogue: Catalogue) -> None:
        self._services, self._intake, self._catalogue = services, intake, catalogue
        self._running: dict[tuple[str, str, str], _Schedule] = {}

    def check(self) -> None:
        for name, table in self._services.config.schedules.items():
            try:
                self._catalogue.exchanges.check_entrance(table.exchange)
                if error := fault_in(_message_of(table), self._services.config):
                    raise error
            except (Refused, TypeError, ValueError) as error:
                raise ConfigError(f"Bad configuration: `schedules.{name}`: {getattr(error, 'reason', error)}") from None

    def follow_config(self) -> None:
        """With other times it is a new schedule, which has missed nothing."""
        tables = {(name, one.cron, one.timezone): one for name, one in self._services.config.schedules.items()}
        for key in self._running.keys() - tables.keys():
            self._running.pop(key).ended = True
        for key, table in tables.items():
            if key in self._running:
                self._running[key].table = table
            else:
                self._running[key] = _Schedule(self._services, self._intake, key[0], table)
                self._services.runtime.spawn(self._running[key].run())


def _message_of(table: ScheduleConfig) -> Batch:
    body, kind = encode_content(table.content)
    batch = Batch([table.key], [body], bytes([kind]), None, [encode_json(table.headers)] if table.headers else None)
    return batch.with_extras(
        ttls=None if table.ttl is None else [table.ttl], groups=[table.group] if table.group else None
    )


class _Schedule:
    def __init__(self, services: Services, intake: Intake, name: str, table: ScheduleConfig) -> None:
        self._runtime, self._intake, self._name, self.table = services.runtime, intake, name, table
        self.ended = False
        self._producer = intake.producers.hold(producer_key("schedule", name, table.cron, table.timezone))
        self._logged_at = -inf
        if not self._producer.accepted:
            self._note_fired(int(self._runtime.now()))

    async def run(self) -> None:
        while True:
            tick = next_tick(self.table.cron, self.table.timezone, self._producer.accepted.edges[-1] - 1)
            while (wait := tick - self._runtime.now()) > 0 and not self.ended:
                await asyncio.sleep(min(wait + 0.001, _LONGEST_SLEEP))
            if self.ended:
                self._intake.producers.release(self._producer)
                return
            second = int(self._runtime.now())
            confirm = await self._publish(second)
            if error := confirm.refusals.get(0):
                self._warn("schedule_refused", reason=str(error), effect="it is tried every second")
                await asyncio.sleep(_RETRY_DELAY)
                continue
            if not confirm.routed[0]:
                self._warn("schedule_unroutable", key=self.table.key)
            self._note_fired(second)

    async def _publish(self, second: int) -> Confirm:
        answer: asyncio.Future[Confirm] = self._runtime.loop.create_future()
        grant, publish = Grant(self._name, admin=True), Publish(_message_of(self.table), self.table.exchange)
        receipt = Line(lambda: None).receipt(
            grant, publish, lambda _, one: None if answer.done() else answer.set_result(one)
        )
        receipt.number(self._producer, [second])
        self._intake.publish(receipt)
        return await answer

    def _note_fired(self, second: int) -> None:
        """Its message may have needed no commit."""
        self._intake.producers.accept(self._producer, [(0, second + 1)], commits=False)
        self._intake.producers.save(self._producer)

    def _warn(self, event: str, **fields: str) -> None:
        if self._runtime.tick() - self._logged_at >= _LOG_PERIOD:
            self._logged_at = self._runtime.tick()
            log.warning(event, schedule=self._name, **fields)
