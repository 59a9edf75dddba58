"""A prepare hook. It may block: the broker runs many at once, and still delivers in order."""

import time

from hanmq.broker.hooks import HookMessage


def add_price(message: HookMessage) -> dict[str, object]:
    time.sleep(0.5)  # as a call to a pricing service would
    return {"order": message.content, "price": len(message.content) * 10}
