"""Work waits in lanes, one for each queue or channel, and a free thread takes its next job from them
in rounds, as far as the throttle lets it. A job is one item, or many if the lane's calls have proved
quick. The threads are daemons, unlike a `ThreadPoolExecutor`'s, so a hung hook cannot keep the process
from exiting.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple

from hanmq.core.rounds import Rounds
from hanmq.core.stats import Timings
from hanmq.pool.locks import YieldingLock
from hanmq.pool.throttle import LIGHT_CALL, Meter, Throttle

_JOB_SECONDS = 0.001
_LONGEST_JOB_SECONDS = 0.02
_LARGEST_JOB = 256
_IDLE_SECONDS = 30
_OVERRUNS_PER_THREAD = 4


class Failed(NamedTuple):
    """The result of a call that raised."""

    error: BaseException


class Lane:
    """`done(first, results)` is called from any thread, and not always in order."""

    __slots__ = ("call", "cost", "done", "job_size", "jobs", "rank", "transfer_size", "waiting")

    def __init__(self, transfer_size: int, call: Callable[[Any], Any], done: Callable[[int, list[Any]], None]) -> None:
        self.transfer_size, self.call, self.done = transfer_size, call, done
        self.waiting: deque[tuple[int, list[Any]]] = deque()
        self.jobs: set[_Job] = set()
        self.job_size = 1
        self.cost: float | None = None  # the processor time of a call, once one has been measured
        self.rank = 0  # its transfer size while it has work, else 0

    @property
    def light(self) -> bool:
        return self.cost is not None and self.cost < LIGHT_CALL


class _Job:
    __slots__ = ("call_started", "first", "items", "lane", "meter", "overran", "results")

    def __init__(self, lane: Lane, first: int, items: list[Any], meter: Meter) -> None:
        self.lane, self.first, self.items, self.meter = lane, first, items, meter
        self.results: list[Any] = []
        self.call_started = monotonic()
        self.overran = False


class Pool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.timings = Timings()
        self._lock = YieldingLock()
        self._has_work = self._lock.condition()
        self._rounds: Rounds[Lane] = Rounds()
        self._light_rounds: Rounds[Lane] = Rounds()  # those of the lanes that the throttle never holds back
        self._throttle = Throttle()
        self._jobs: dict[Meter, _Job] = {}
        self._ranks: Counter[int] = Counter()
        self._threads: set[threading.Thread] = set()
        self._dealt: _Job | None = None
        self._idle = self._overruns = 0
        self._calling = self._pausing = self._closed = False

    def lookahead(self, lane: Lane) -> int:
        """How many items a lane needs ahead of its reader, so that one slow call idles no thread."""
        return max(4 * self._share(lane), 8, 32 * lane.job_size if lane.job_size > 1 else 0)

    def submit(self, lane: Lane, first: int, items: list[Any]) -> None:
        """Queue items, numbered from `first`."""
        with self._lock:
            if lane.waiting and lane.waiting[-1][0] + len(lane.waiting[-1][1]) == first:
                lane.waiting[-1][1].extend(items)  # so that quick calls can be made in runs
            else:
                lane.waiting.append((first, items))
                self._update(lane)
            self._call_for_a_thread()

    def cancel(self, lane: Lane) -> None:
        """Forget the items that have not started."""
        with self._lock:
            lane.waiting.clear()
            self._rounds.leave(lane)
            self._light_rounds.leave(lane)
            self._update(lane)

    def give_up_on_overruns(self, lane: Lane, timeout: float) -> float:
        """Fail the calls that have run for `timeout`, and return the seconds until another can have."""
        now = oldest = monotonic()
        failed = []
        with self._lock:
            for job in lane.jobs:
                results = job.results[:]
                if job.overran or len(results) == len(job.items):
                    continue
                if now - job.call_started < timeout:
                    oldest = min(oldest, job.call_started)
                    continue
                job.overran = True
                self._throttle.finish(job.meter)
                self._overruns += 1
                error = TimeoutError(f"the call took more than {timeout:g} s (prepare_timeout)")
                results.append(Failed(error))
                self._put_back(job, len(results))
                failed.append((job.first, results))
            self._update(lane)
            self._call_for_a_thread()
        for first, results in failed:
            lane.done(first, results)
        return oldest + timeout - now

    def close(self, patience: float = 0) -> None:
        """Start no more jobs, and wait up to `patience` seconds for those that are running."""
        with self._lock:
            self._closed = True
            self._has_work.notify_all()
            threads = list(self._threads)
        deadline = monotonic() + patience
        for thread in threads if threading.current_thread() not in threads else ():
            thread.join(max(0, deadline - monotonic()))

    def _share(self, lane: Lane) -> int:
        """Half the threads for the largest transfer size at work, and the others in proportion."""
        largest = max(lane.transfer_size, 0, *self._ranks)
        return max(1, round(self.size // 2 * lane.transfer_size / largest))

    def _may_start(self, lane: Lane) -> bool:
        # Quick calls are bound by the GIL, and more threads would only fight over it.
        running = len(lane.jobs)
        if lane.job_size > 1 and running >= 2:
            return bool(lane.waiting) and running < self._share(lane) // lane.job_size
        return bool(lane.waiting) and running < self._share(lane)

    def _update(self, lane: Lane) -> None:
        rank = lane.transfer_size if lane.waiting or not all(job.overran for job in lane.jobs) else 0
        if rank != lane.rank:
            self._ranks[lane.rank] -= 1
            self._ranks[rank] += 1
            del self._ranks[0]
            self._ranks = +self._ranks
            lane.rank = rank
        if self._may_start(lane):
            self._rounds.join(lane, lane.transfer_size)
            if lane.light:
                self._light_rounds.join(lane, lane.transfer_size)

    def _call_for_a_thread(self) -> None:
        """One at a time, each calling the next: items gather meanwhile, and quick ones go in runs."""
        rounds = self._light_rounds if self._pausing else self._rounds
        if self._calling or self._closed or not rounds.round_size or len(self._jobs) >= self._capacity:
            return
        if self._idle:
            self._calling = True
            self._has_work.notify()
        elif len(self._threads) < self._capacity:
            thread = threading.Thread(target=self._work, name="hanmq-prepare", daemon=True)
            # If the system allows no more threads, the work waits for one that exists.
            with suppress(RuntimeError):
                thread.start()
                self._threads.add(thread)
                self._calling = True

    @property
    def _capacity(self) -> int:
        return self.size + min(self._overruns, _OVERRUNS_PER_THREAD * self.size)

    def _start_job(self, lane: Lane, _: int) -> int:
        if not self._may_start(lane):
            return 0
        first, items = lane.waiting.popleft()
        if len(items) > lane.job_size:
            lane.waiting.appendleft((first + lane.job_size, items[lane.job_size :]))
        meter = self._throttle.start(lane.cost, monotonic())
        self._dealt = self._jobs[meter] = _Job(lane, first, items[: lane.job_size], meter)
        lane.jobs.add(self._dealt)
        return 1

    def _start_light_job(self, lane: Lane, most: int) -> int:
        return self._start_job(lane, most) if lane.light else 0

    def _start_first_job(self, lane: Lane, most: int) -> int:
        return 0 if lane.jobs else self._start_job(lane, most)

    def _deal(self) -> float:
        """Start a job if one may start. Returns how long the throttle holds others back."""
        throttle, now = self._throttle, monotonic()
        for meter in throttle.look(now):
            lane = self._jobs[meter].lane
            lane.cost = max(lane.cost or 0, meter.used)
        room, pause = min(1, self._capacity - len(self._jobs)), throttle.pause(now)
        if not pause:
            self._rounds.deal(room, self._start_job)
            return 0
        self._light_rounds.deal(room, self._start_light_job)
        if not self._dealt and throttle.has_held_too_long(now):
            busy = {job.lane for job in self._jobs.values()}
            self._rounds.deal(room, self._start_first_job)
            for lane in busy:
                self._update(lane)
        return pause if self._rounds.round_size else 0

    def _put_back(self, job: _Job, done: int) -> None:
        if done < len(job.items):
            job.lane.waiting.appendleft((job.first + done, job.items[done:]))
            job.lane.job_size = 1

    def _work(self) -> None:
        with self._lock:
            self._calling = False
        while job := self._next_job():
            self._run(job)
            del job  # an idle thread must not keep a lane alive

    def _next_job(self) -> _Job | None:
        with self._lock:
            wanted = True
            while not self._closed:
                pause = self._deal()
                if job := self._dealt:
                    self._dealt = None
                    self._call_for_a_thread()
                    return job
                if not wanted:
                    self._threads.remove(threading.current_thread())
                    break
                self._idle += 1
                if pause and not self._pausing:
                    self._wait_out(pause)
                else:
                    wanted = self._has_work.wait(_IDLE_SECONDS)
                self._idle -= 1
                self._calling = False
        return None

    def _wait_out(self, pause: float) -> None:
        """One thread at a time watches for the throttle to open."""
        self._pausing, ends = True, monotonic() + pause
        if not self._has_work.wait(pause):
            self._throttle.woke(monotonic() - ends)
        self._pausing = False

    def _run(self, job: _Job) -> None:
        lane, results = job.lane, job.results
        started = now = job.call_started = monotonic()
        for item in job.items:
            try:
                results.append(lane.call(item))
            except BaseException as error:
                results.append(Failed(error))
            now = job.call_started = monotonic()
            if job.overran or now - started > _LONGEST_JOB_SECONDS:
                break
        cost = job.meter.total() / len(results)
        with self._lock:
            lane.jobs.remove(job)
            del self._jobs[job.meter]
            self._throttle.finish(job.meter)
            lane.cost = cost if lane.cost is None else (lane.cost + cost) / 2
            self.timings.record(now - started, len(results))
            if job.overran:
                self._overruns -= 1
            else:
                fitting = int(_JOB_SECONDS * len(results) / max(now - started, 1e-9))
                lane.job_size = max(1, min(fitting, 4 * len(results), _LARGEST_JOB))
                self._put_back(job, len(results))
            self._update(lane)
        if not job.overran:
            lane.done(job.first, results)
