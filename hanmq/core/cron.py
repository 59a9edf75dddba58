"""The times of a cron line. They are those of Debian's cron, across changes of daylight saving time too."""

from datetime import datetime
from math import inf
from zoneinfo import ZoneInfo

from cronsim import CronSim

NAMED_LINES = {
    "@hourly": "0 * * * *", "@daily": "0 0 * * *", "@midnight": "0 0 * * *", "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *", "@yearly": "0 0 1 1 *", "@annually": "0 0 1 1 *",
}  # fmt: skip


def next_tick(cron: str, timezone: str, after: float) -> float:
    """Raises `CronSimError` for a bad line."""
    line, start = NAMED_LINES.get(cron, cron), datetime.fromtimestamp(after, ZoneInfo(timezone))
    # From inside an hour that is repeated, the library may first give a time in its earlier run.
    ticks = (time.timestamp() for time in CronSim(line, start))
    return next((tick for tick in ticks if tick > after), inf)
