"""A queue's log and its readers. Each message in the log is in exactly one of these states:

    delayed ──due──▶ ready ──hand_out──▶ held ──ack──▶ settled ──sweep──▶ gone
       ▲              ▲ │                 │ │             ▲
       │              │ └──────────────────────────────────┘ sent to a listener, if no ack is required
       │              └──give_back, or a retry at once──┘ │
       └──moved── claimed ◀──a retry after a pause, or out of attempts──┘
         gone ◀──moved──┘ ◀──claim── ready or delayed: expired, replayed, or to be sorted

Consumers all take from one cursor, and each listener has its own. A settled message stays until
every listener has passed it. A claimed one is about to be written elsewhere, and leaves in that commit.
A ready message may be held back by its group.
"""

from collections.abc import Sequence
from itertools import groupby

from hanmq.core.delivery.cursor import Cursor
from hanmq.core.delivery.groups import Groups
from hanmq.core.delivery.retries import Failure, Nack, judge
from hanmq.core.log.log import Log
from hanmq.core.log.segment import FRONT, LANE, MAIN, SOON, Piece, Reason, Segment
from hanmq.core.ranges import Ranges
from hanmq.core.settings import QueueSettings
from hanmq.protocol.batch import Span, count_of, spans_of

_MOST_FAILURES = 50_000
_SCANS_AT_ONCE = 8
_MEASURED = 64
STEP_PIECES = 1024
"""How many pieces one step of a walk over a backlog may change."""


class Backlog:
    def __init__(self, log: Log, settings: QueueSettings) -> None:
        self.log, self.settings = log, settings
        self.ready = Cursor(log)
        self.listeners: dict[Cursor, None] = {}
        self.taken, self.settled = Ranges(), Ranges()
        """The first has what is held or claimed."""
        self.sent = Ranges()
        """What listeners had been sent when acks stopped being required, until it is settled."""
        log.pin(self.taken)
        log.pin(self.settled)
        self.held = self.claimed = self.lingering = self.postponing = 0
        self.failures: list[Failure] = []
        """Claimed messages that have yet to be moved."""
        self.groups: Groups | None = None
        self._moving = Ranges()
        """What is claimed, and comes back if its move is refused."""
        self._urgent_end = log.tail.next_in_front(0)
        self._last_serial = 0
        self._sent_until = [log.tail.next_id, self._urgent_end]
        """In MAIN and in FRONT. What a start finds may have been sent by the run before."""

    @property
    def waiting(self) -> int:
        """How many messages a consumer could take."""
        count = self.log.count - self.log.delayed - self.held - self.claimed - self.lingering
        if groups := self.groups:  # one may be counted twice, which must not hide another
            return max(count - len(groups.blocked) - len(groups.paused), int(self.claimed > 0 or bool(groups.paused)))
        return count

    @property
    def taken_size(self) -> int:
        """The bytes of content that are held or claimed. Of many, it is an even share."""
        if (count := self.held + self.claimed) > _MEASURED:
            return self.log.size * count // self.log.count
        return sum([piece[0].size_of(*piece[1:]) for span in self.taken for piece in self.log.pieces(*span)])

    def configure(self, settings: QueueSettings) -> None:
        if settings.require_ack and not self.settings.require_ack:
            # These were only sent to listeners, and have not left yet.
            sent = self.log.spent.outside_all(list(self.settled))
            self.lingering -= count_of(self.settled.remove_all(sent))
            self.ready.unsent.add_all(sent)
            self.sent = Ranges()
        elif self.settings.require_ack and not settings.require_ack:
            for cursor in self.listeners:
                self.sent.add_all(cursor.unsent.outside(MAIN, SOON))
        self.settings = settings

    def listen(self, serial: int) -> Cursor:
        self._last_serial = serial
        self.listeners[cursor := Cursor(self.log, serial)] = None
        cursor.unsent.remove_all(list(self.log.spent))
        return cursor

    def unlisten(self, cursor: Cursor) -> None:
        del self.listeners[cursor]

    # Handing out.

    def head(self, cursor: Cursor, most: int, now: float) -> Piece | int | None:
        """Up to `most` of a cursor's next messages, or the position to read from before they can be told."""
        if len(self.failures) > _MOST_FAILURES and cursor is self.ready:
            return None
        scans = _SCANS_AT_ONCE
        while isinstance(found := cursor.head(self._urgent_end), tuple):
            segment, start, end = found
            if segment.batch is None:
                return start
            extras = segment.batch.extras
            if extras is None:
                return segment, start, min(end, start + most)
            if segment.grouped and cursor is self.ready and not self.is_scanned(start):
                if (scans := scans - 1) < 0:
                    return start
                if not self.scan_groups(segment, now):
                    return None
                continue
            low, high = start - segment.first, min(end, start + most) - segment.first
            if extras.expiries and segment.expiry <= now:
                expired, count = _run([expiry <= now for expiry in extras.expiries[low:high]])
                high = low + count
                if expired:
                    self._pass_expired(cursor, segment, start, end, now)
                    continue
            if extras.last_listeners and cursor.serial:
                heard, count = _run([cursor.serial <= last for last in extras.last_listeners[low:high]])
                high = low + count
                if heard:
                    cursor.advance(start, start + count)
                    continue
            return segment, start, start + high - low
        return found

    def note_sent(self, start: int, end: int) -> list[bool] | None:
        """To a consumer. Returns which of them one may have had already, if any."""
        until = self._sent_until[lane := start >= FRONT]
        if end > until:
            self._sent_until[lane] = end
        return [position < until for position in range(start, end)] if start < until else None

    def hand_out(self, cursor: Cursor, segment: Segment, start: int, end: int) -> None:
        low = cursor.advance(start, end)
        if cursor is self.ready:
            self.taken.add(start, end)
            self.held += end - start
        elif not (self.settings.require_ack or segment.origin):
            if low < start and not self.log.present.overlaps(low, start):
                self.ready.unsent.remove(low, start)
            self._let_go(self.ready.unsent.remove(start, end))

    def settle_sent(self) -> int | None:
        """Settle some of `sent`. Returns where to read and go on, if that was not all."""
        for _ in range(STEP_PIECES):
            start, end = self.sent.span_from(MAIN)
            if isinstance(found := self.log.first(start, end), int):
                return found
            if found:
                segment, low, end = found
                if not segment.origin:
                    self._linger(self.ready.unsent.remove(low, end))
            self.sent.remove(start, end)
            if not self.sent:
                return None
        return self.sent.first

    # Groups.

    def is_scanned(self, position: int) -> bool:
        return self.groups is not None and position < self.groups.scanned

    def scan_groups(self, segment: Segment, now: float) -> bool:
        """The consumers' cursor has come to a segment that is in memory. False if it must wait."""
        groups = self.groups = self.groups or Groups()
        if groups.full or self._moving.overlaps(groups.scanned, segment.first):
            return False
        spans = self.settled.outside_all(self.log.present.within(max(groups.scanned, segment.first), segment.end))
        self.ready.unsent.remove_all(spans_of(groups.scan(segment, spans, now)))
        return True

    def end_pauses(self, now: float) -> None:
        if self.groups:
            self._let_follow(self.groups.end_pauses(now, 8 * STEP_PIECES))

    def forget_lost(self) -> None:
        """Rows have gone from the store, and no group may wait for what they held."""
        known = self.groups.known() if self.groups else []
        self._leave(spans_of([position for position in known if self.log.first(position, position + 1) is None]))

    def _leave(self, spans: Sequence[Span]) -> None:
        if self.groups:
            self._let_follow(self.groups.leave(spans))

    def _let_follow(self, positions: list[int]) -> None:
        if positions:
            spans = spans_of(positions)
            self.ready.unsent.add_all(self.taken.outside_all(spans) if self.claimed else spans)

    def _pause(self, failure: Failure, now: float) -> None:
        """The messages are not in the consumers' cursor."""
        groups = self.groups = self.groups or Groups()
        self.log.set_pause(failure.segment, failure.start, failure.end, failure.due, now)
        for position in range(failure.start, failure.end):
            groups.pause(position, failure.due)
        self._return([(failure.start, failure.end)])

    def _sendable(self, spans: Sequence[Span]) -> Sequence[Span]:
        if not (self.groups and (self.groups.blocked or self.groups.paused)):
            return spans
        return spans_of([at for span in spans for at in range(*span) if not self.groups.holds_back(at)])

    # Settling what consumers hold.

    def ack(self, spans: Sequence[Span]) -> int:
        """Returns how many that was."""
        self.taken.remove_all(spans)
        self.held -= (count := count_of(spans))
        self.log.note_gone(spans)
        self._finish(spans)
        return count

    def give_back(self, spans: Sequence[Span]) -> None:
        self.held -= count_of(spans)
        self._return(spans)

    def fail(self, spans: Sequence[Span], nack: Nack, now: float) -> None:
        """Count a failed attempt for held messages."""
        self.held -= count_of(spans)
        last_listener = self._last_serial if self.listeners else 0
        for span in spans:
            for piece in self.log.pieces(*span):
                for failure in judge(piece, nack, self.settings, now, last_listener):
                    if failure.reason is None and failure.due <= now:
                        self._return([(failure.start, failure.end)])
                        self.log.touch(piece[0])
                    elif failure.reason is None and piece[0].stays_in_place and failure.start < FRONT:
                        self._pause(failure, now)
                    else:
                        self.claimed += failure.end - failure.start
                        self._note(failure)

    # Claiming, moving and removing.

    def free(self, start: int, end: int) -> list[Span]:
        """The present messages in a span that are neither held, claimed nor settled."""
        return self.settled.outside_all(self.untaken(start, end))

    def untaken(self, start: int, end: int) -> list[Span]:
        return self.taken.outside_all(self.log.present.within(start, end))

    def claim(self, spans: Sequence[Span]) -> None:
        """The spans are free, and are about to be moved."""
        self._moving.add_all(spans)
        self._claim(spans)

    def _claim(self, spans: Sequence[Span]) -> None:
        self.taken.add_all(spans)
        self.ready.unsent.remove_all(spans)
        self.claimed += count_of(spans)

    def unclaim(self, spans: Sequence[Span]) -> None:
        self.taken.remove_all(spans)
        self._moving.remove_all(spans)
        self.ready.unsent.add_all(self._sendable([span for span in spans if span[0] < SOON]))
        self.claimed -= count_of(spans)

    def reject(self, spans: Sequence[Span], reason: Reason) -> None:
        """Have free messages dead-lettered."""
        self._claim(spans)
        for span in spans:
            for segment, start, end in self.log.pieces(*span):
                self._note(Failure(segment, start, end, reason))

    def fail_to_prepare(self, position: int, error: str, now: float) -> bool:
        """False if others have had the message, so that it is not the listener's to fail."""
        for piece in self.log.pieces(position, position + 1) if self.free(position, position + 1) else ():
            segment, span = piece[0], (position, position + 1)
            if segment.grouped and self.settings.require_ack and not self.is_scanned(position):
                break
            [failure] = judge(piece, Nack(error, reason="prepare_failed"), self.settings, now, 0)
            if failure.reason is None and segment.grouped and self.settings.require_ack:
                self.ready.unsent.remove(*span)
                self._pause(failure, now)
                return True
            self._claim([span])
            for cursor in self.listeners:
                cursor.unsent.remove(*span)
            self._note(failure)
            return True
        return False

    def moved(self, spans: Sequence[Span]) -> None:
        """Claimed messages are safe elsewhere, or are to be dropped."""
        self.taken.remove_all(spans)
        self.claimed -= count_of(spans)
        self._moving.remove_all(spans)
        self.log.remove(spans)
        self._leave(spans)
        self.ready.close_gaps(spans)

    def failures_moved(self, count: int) -> None:
        """The same for the first failures. One that a consumer failed stays for the listeners that are owed it."""
        done = self.failures[:count]
        del self.failures[:count]
        self.log.note_gone(sorted([(failure.start, failure.end) for failure in done if failure.reason]))
        self.postponing -= sum([failure.end - failure.start for failure in done if failure.reason is None])
        owed = sorted([(failure.start, failure.end) for failure in done if failure.last_listener])
        self.taken.remove_all(owed)
        self.claimed -= count_of(owed)
        self._finish(owed)
        self.moved(sorted([(failure.start, failure.end) for failure in done if not failure.last_listener]))

    def discard(self, start: int, end: int) -> int:
        """Remove the present messages in a span that are neither held nor claimed, and return how many."""
        spans = self.untaken(start, end)
        self.lingering -= count_of(self.settled.remove(start, end))
        self.log.note_gone(spans)
        self.log.remove(spans)
        self._leave(spans)
        return count_of(spans)

    def abandon_failures(self, segment: Segment | None = None) -> None:
        """Give up moving one segment's failures, or all."""
        dropped = [failure for failure in self.failures if segment in (None, failure.segment)]
        self.failures = [failure for failure in self.failures if segment not in (None, failure.segment)]
        self.postponing -= sum([failure.end - failure.start for failure in dropped if failure.reason is None])
        self.unclaim(sorted([(failure.start, failure.end) for failure in dropped]))

    def promote(self, segment: Segment) -> None:
        """A delayed segment is due. If it is older than what waits in MAIN, so is all before it in FRONT."""
        self.log.promote(segment)
        main = self.ready.first(MAIN)
        assert segment.id_range
        if main is None or segment.id_range[0] < (main if isinstance(main, int) else main[1]):
            self._urgent_end = segment.end

    def sweep(self) -> None:
        """Let go of the settled messages that every listener has passed."""
        for lane in (MAIN, FRONT):
            if self.settled.overlaps(lane, lane + LANE):
                heads = [cursor.first(lane) for cursor in self.listeners]
                owed = [head if isinstance(head, int) else head[1] for head in heads if head is not None]
                if spans := self.settled.remove(lane, min([*owed, lane + LANE])):
                    self.lingering -= count_of(spans)
                    self.log.note_gone(self.log.spent.outside_all(spans))
                    self.log.remove(spans)

    def _return(self, spans: Sequence[Span]) -> None:
        self.taken.remove_all(spans)
        self.ready.unsent.add_all(self._sendable(spans))
        for span in spans:
            for segment, _, _ in self.log.pieces(*span):
                if segment.expiry < segment.timer:  # it may have expired while it was held
                    self.log.set_timer(segment, segment.expiry)

    def _let_go(self, spans: list[Span]) -> None:
        self._leave(spans)
        if spans and len(self.listeners) == 1:
            self.log.note_gone(spans)
            self.log.remove(spans)
        elif spans:
            self._linger(spans)

    def _linger(self, spans: Sequence[Span]) -> None:
        self.settled.add_all(spans)
        self.lingering += count_of(spans)

    def _finish(self, spans: Sequence[Span]) -> None:
        if self.groups:
            self._leave(spans)
        if self.listeners:
            self._linger(spans)
            self.log.spend(spans)
        else:
            self.log.remove(spans)

    def _note(self, failure: Failure) -> None:
        self.failures.append(failure)
        if failure.reason is None:
            self.postponing += failure.end - failure.start
            self.log.note_retry(failure.due)

    def _pass_expired(self, cursor: Cursor, segment: Segment, start: int, end: int, now: float) -> None:
        assert segment.batch and segment.batch.extras and segment.batch.extras.expiries
        expiries, stop = segment.batch.extras.expiries, start
        while stop < end and expiries[stop - segment.first] <= now:
            stop += 1
        cursor.advance(start, stop)
        if segment.timer > now:
            self.log.set_timer(segment, now)


def _run(flags: list[bool]) -> tuple[bool, int]:
    """The first flag, and how many in a row are like it."""
    flag, run = next(groupby(flags))
    return flag, len(list(run))
