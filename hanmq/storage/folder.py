"""The files that a storage folder holds beside the database: a lock, a reserve, a mark and a token."""

import fcntl
import os
from pathlib import Path
from typing import IO

from hanmq.storage.base import StoreBusy

RESERVE_BYTES = 8 * 2**20


def sync_directory(path: Path) -> None:
    """Make the names in a directory survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.database = self.path / "hanmq.db"
        self._reserve = self.path / "reserve"
        self._token = self.path / "admin-token"
        self._mark = self.path / "last-commit"
        self._mark_file: IO[bytes] | None = None
        self._lock: IO[bytes] | None = None

    def create(self) -> None:
        missing = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in missing:
            sync_directory(path.parent)

    def lock(self) -> None:
        self.create()
        self._lock = (self.path / "lock").open("ab")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreBusy(f"Another broker is using {self.path}. Stop it, or choose another storage.") from None

    def unlock(self) -> None:
        for file in filter(None, (self._mark_file, self._lock)):
            file.close()
        self._mark_file = None

    def read_mark(self) -> bytes:
        kept = self._mark.read_bytes() if self._mark.exists() else b""
        return kept[1 : 1 + kept[0]] if kept else b""

    def write_mark(self, mark: bytes) -> None:
        """Not synced: after a power cut it may be behind the database, which is harmless."""
        try:
            if self._mark_file is None:
                self._mark.touch()
                self._mark_file = self._mark.open("r+b", buffering=0)
            os.pwrite(self._mark_file.fileno(), bytes([len(mark)]) + mark, 0)
        except OSError:
            pass

    def free_bytes(self) -> int:
        stats = os.statvfs(self.path)
        return stats.f_bavail * stats.f_frsize

    def keep_reserve(self) -> None:
        """Hold some of the disk back, since even deleting from a database needs room."""
        if not self._reserve.exists() or self._reserve.stat().st_size < RESERVE_BYTES:
            self._reserve.write_bytes(bytes(RESERVE_BYTES))

    def spend_reserve(self) -> None:
        self._reserve.unlink(missing_ok=True)

    def kept_admin_token(self) -> str:
        return self._token.read_text("utf-8-sig").strip() if self._token.exists() else ""

    def admin_token(self, candidate: str) -> str:
        if kept := self.kept_admin_token():
            return kept
        self.create()
        self._token.touch(mode=0o600)
        with self._token.open("w") as file:
            print(candidate, file=file, flush=True)
            os.fsync(file.fileno())
        return candidate
