"""The pseudo-label memory: one SQLite file with each teacher's labels for each image. See docs/formats.md."""

import json
import shutil
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ismt.errors import DamagedFile, check_version

FORMAT_VERSION = 1
SCHEMA = f"""
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL, checksum INTEGER NOT NULL);
CREATE TABLE images (key TEXT PRIMARY KEY, about TEXT NOT NULL, labels BLOB NOT NULL, checksum INTEGER NOT NULL);
CREATE TABLE absent (key TEXT PRIMARY KEY, about TEXT NOT NULL, labels BLOB NOT NULL, checksum INTEGER NOT NULL);
"""


class Entry(NamedTuple):
    key: str
    name: str  # the file name as the user's dataset gives it
    path: str
    image_id: int | str
    height: int
    width: int
    labels: Sequence[np.ndarray]  # one array for each teacher


def pack(per_teacher: Sequence[np.ndarray]) -> bytes:
    counts = [len(per_teacher), *map(len, per_teacher)]
    return np.array(counts, "<i4").tobytes() + np.concatenate(per_teacher).astype("<f4").tobytes()


def unpack(blob: bytes) -> list[np.ndarray]:
    teachers = int.from_bytes(blob[:4], "little")
    labels = np.frombuffer(blob, "<f4", offset=4 + 4 * teachers).reshape(-1, 6).copy()
    return np.split(labels, np.frombuffer(blob, "<i4", teachers, 4).cumsum()[:-1])


def sealed(*fields: bytes | str) -> tuple[bytes | str | int, ...]:
    """A row: these fields, and their checksum."""
    return *fields, zlib.crc32(b"".join(field.encode() if isinstance(field, str) else field for field in fields))


class Memory:
    """One process at a time uses a file, so it takes no locks, which network file systems get wrong."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection

    @classmethod
    def open(cls, snapshot: Path) -> Self:
        """A snapshot, for reading, after a check of every row."""
        try:
            with ExitStack() as on_failure:
                db = on_failure.enter_context(closing(_read_only(snapshot)))
                check_version(snapshot, db.execute("PRAGMA user_version").fetchone()[0], FORMAT_VERSION)
                facts = db.execute("SELECT name, value, checksum FROM facts")
                labels = (db.execute(f"SELECT key, about, labels, checksum FROM {t}") for t in ("images", "absent"))
                rows = chain(facts, *labels)
                intact = all(row == sealed(*row[:-1]) for row in rows)
                if not intact or db.execute("PRAGMA integrity_check").fetchone() != ("ok",):
                    raise DamagedFile(f"{snapshot} is damaged: its contents do not match their checksums.")
                on_failure.pop_all()
        except (sqlite3.DatabaseError, TypeError, UnicodeError) as error:
            raise DamagedFile(f"{snapshot} is missing or damaged: {error}.") from error
        return cls(db)

    @classmethod
    def create(cls, path: Path, snapshot: Path | None = None) -> Self:
        """A working copy, empty or of a snapshot that `open` accepts. It is never reopened, so it has no journal."""
        path.unlink(missing_ok=True)
        if snapshot is not None:
            shutil.copyfile(snapshot, path)
        db = _connect(path)
        if snapshot is None:
            db.executescript(SCHEMA)
        return cls(db)

    def save(self, path: Path) -> None:
        self._db.commit()
        with closing(_connect(path)) as copy:
            self._db.backup(copy)

    def close(self) -> None:
        self._db.close()

    def read(self, key: str) -> list[np.ndarray] | None:
        row = self._db.execute("SELECT labels FROM images WHERE key = ?", (key,)).fetchone()
        return unpack(row[0]) if row else None

    def write(self, entries: Iterable[Entry]) -> None:
        self._db.executemany(
            "INSERT INTO images VALUES (?, ?, ?, ?) ON CONFLICT (key) "
            "DO UPDATE SET about = excluded.about, labels = excluded.labels, checksum = excluded.checksum",
            (sealed(entry.key, json.dumps(entry[1:-1]), pack(entry.labels)) for entry in entries),
        )

    def keep_only(self, keys: set[str]) -> None:
        """Set the other images aside, unseen by every method, until a later call names them again."""
        self._db.create_function("kept", 1, keys.__contains__)
        self._db.executescript("""
            REPLACE INTO absent SELECT * FROM images WHERE NOT kept(key);
            DELETE FROM images WHERE NOT kept(key);
            INSERT OR IGNORE INTO images SELECT * FROM absent WHERE kept(key);
            DELETE FROM absent WHERE kept(key);
        """)

    def __contains__(self, key: str) -> bool:
        return self._db.execute("SELECT 1 FROM images WHERE key = ?", (key,)).fetchone() is not None

    def __len__(self) -> int:
        return self._db.execute("SELECT count(*) FROM images").fetchone()[0]

    def __iter__(self) -> Iterator[Entry]:
        """Every entry, in the order of the keys, one at a time."""
        for key, about, labels in self._db.execute("SELECT key, about, labels FROM images ORDER BY key"):
            yield Entry._make([key, *json.loads(about), unpack(labels)])

    def fact(self, name: str) -> Any:
        row = self._db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else None

    def set_facts(self, **facts: Any) -> None:
        self._db.executemany(
            "REPLACE INTO facts VALUES (?, ?, ?)", [sealed(k, json.dumps(v)) for k, v in facts.items()]
        )


def _read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1&mode=ro", uri=True)


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{path.absolute().as_uri()}?nolock=1", uri=True)
    connection.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;")
    return connection
