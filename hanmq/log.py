"""Structured logs. They go through `logging`, so a program that embeds the broker decides where."""

import logging
import sys

import structlog
from structlog.stdlib import BoundLogger, ProcessorFormatter

log: BoundLogger = structlog.wrap_logger(
    logging.getLogger("hanmq"),
    processors=[structlog.stdlib.filter_by_level, ProcessorFormatter.wrap_for_formatter],
    wrapper_class=BoundLogger,
)


def log_to_stderr(level: str) -> None:
    """Readable lines on a terminal, and JSON otherwise. Both quote values, so text stays text."""
    renderers: list[structlog.typing.Processor]
    if sys.stderr.isatty():
        plain = structlog.dev.plain_traceback
        renderers = [structlog.dev.ConsoleRenderer(repr_native_str=True, exception_formatter=plain)]
    else:
        renderers = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    handler = logging.StreamHandler()
    handler.setFormatter(
        ProcessorFormatter(
            processors=[
                structlog.stdlib.add_log_level,
                structlog.processors.TimeStamper(fmt="iso"),
                ProcessorFormatter.remove_processors_meta,
                *renderers,
            ]
        )
    )
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
