"""Opening, validating and querying `barreleye.db`. It needs SQLite 3.34."""

import json
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from barreleye.errors import BarreleyeError
from barreleye.files import replace_atomically
from barreleye.progress import log
from barreleye.storage.migrations import FORMAT, migrate_database

DATABASE_NAME = "barreleye.db"
_FILE_MODE = 0o600  # the database holds snapshots and paths of people
_PRAGMAS = """
PRAGMA journal_mode = WAL;
PRAGMA journal_size_limit = 4194304;
PRAGMA secure_delete = ON;
PRAGMA foreign_keys = ON;
"""


def list_database_files(path: Path) -> list[Path]:
    """Return `path` and the paths of its journal files."""
    return [path.with_name(path.name + suffix) for suffix in ("", "-wal", "-shm", "-journal")]


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(uri, uri=True, autocommit=True, check_same_thread=False)


def _create_database(path: Path) -> None:
    """Create it atomically, so a crash leaves no empty file. Journal files inherit its mode."""
    with replace_atomically(path) as temp_path:
        temp_path.touch(_FILE_MODE)
        with closing(_connect(temp_path, "rw")) as db:
            db.execute("PRAGMA auto_vacuum = FULL")
            migrate_database(db)
        for journal in list_database_files(path)[1:]:  # a deleted database's would corrupt this one
            journal.unlink(missing_ok=True)


def _restrict_permissions(path: Path) -> None:
    for file in list_database_files(path):
        try:
            if file.is_file() and file.stat().st_mode & 0o077:
                file.chmod(_FILE_MODE)
        except PermissionError:
            log.warning("%s is readable by other users, and only its owner can change that.", file)


def _validate_database(path: Path, check_pages: bool) -> int:
    """Return the format of `path`, or raise if it is corrupt or unknown. Does not modify it."""
    try:
        # SQLite needs write access to roll back a transaction that a kill interrupted.
        mode = "rw" if list_database_files(path)[-1].exists() else "ro"
        with closing(_connect(path, mode)) as db:
            [version] = db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise BarreleyeError(f"{path}: made by a newer barreleye; upgrade to open it")
            [result] = db.execute("PRAGMA quick_check(1)").fetchone() if check_pages else ["ok"]
            tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise
        defect = f"corrupt ({error})"
    else:
        if result != "ok":
            defect = f"corrupt ({result.splitlines()[-1]})"
        elif not (version and tables >= {"events", "counts", "state"}):
            defect = "not barreleye's" if tables else "empty"
        else:
            return version
    raise BarreleyeError(
        f"{path}: the database is {defect}; restore a backup, or move it away to count from zero"
    )


@contextmanager
def convert_database_errors(path: Path) -> Iterator[None]:
    """Raise SQLite's errors, such as a full disk, as `BarreleyeError`."""
    try:
        yield
    except sqlite3.Error as error:
        raise BarreleyeError(f"{path}: {error}") from None


class Database:
    """The database at `path`, which is created or migrated as needed. Thread-safe.

    Queries have their own connections, so they never wait for a transaction or delay one. With
    `read_only`, all queries see one snapshot, and an older format is migrated in a temporary copy.
    """

    def __init__(self, path: Path, read_only: bool = False) -> None:
        self.path, self._read_only = path, read_only
        self._lock, self._readers = threading.Lock(), list[sqlite3.Connection]()
        with convert_database_errors(path):
            if not read_only:
                _restrict_permissions(path) if path.exists() else _create_database(path)
            version = _validate_database(path, check_pages=not read_only)
            self._connection = _connect(path, "ro" if read_only else "rw")
            if version < FORMAT and read_only:
                with closing(self._connection) as original:
                    self._connection = sqlite3.connect("", autocommit=True)
                    original.backup(self._connection)
            if version < FORMAT:
                migrate_database(self._connection)
            self._connection.executescript("BEGIN" if read_only else _PRAGMAS)

    def close(self) -> None:
        with self._lock:
            while self._readers:
                self._readers.pop().close()
            if not self._read_only:
                # Without a write-ahead log it can be read on read-only media.
                with suppress(sqlite3.Error):
                    self._connection.executescript(
                        "PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE"
                    )
            self._connection.close()

    @contextmanager
    def begin_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield the writing connection; commit if the block succeeds, and roll back otherwise."""
        with self._lock:
            self._connection.execute("BEGIN IMMEDIATE")
            try:
                yield self._connection
                self._connection.execute("COMMIT")
            finally:
                if self._connection.in_transaction:
                    self._connection.execute("ROLLBACK")

    def query(self, sql: str, *parameters: object) -> list[Any]:
        """Return the committed rows that `sql` selects."""
        if self._read_only:
            return self._connection.execute(sql, parameters).fetchall()
        try:
            reader = self._readers.pop()
        except IndexError:
            reader = _connect(self.path, "ro")
        try:
            return reader.execute(sql, parameters).fetchall()
        finally:
            self._readers.append(reader)

    def query_value(self, sql: str, *parameters: object) -> Any:
        """Return the first column of the first row; None if there is no row."""
        return next((row[0] for row in self.query(sql, *parameters)), None)

    def read_state(self, key: str, default: Any = None) -> Any:
        value = self.query_value("SELECT value FROM state WHERE key = ?", key)
        return default if value is None else json.loads(value)

    def read_states(self, prefix: str) -> dict[str, Any]:
        """Return the states whose keys start with `prefix`, by the rest of their keys."""
        rows = self.query("SELECT key, value FROM state WHERE instr(key, ?) = 1", prefix)
        return {key.removeprefix(prefix): json.loads(value) for key, value in rows}

    def save_states(self, states: Mapping[str, object]) -> None:
        with self.begin_transaction() as db:
            write_states(db, states)

    def get_size(self) -> int:
        """Return the size in bytes, without the journal."""
        return self.query_value("PRAGMA page_count") * self.query_value("PRAGMA page_size")


def write_states(db: sqlite3.Connection, states: Mapping[str, object]) -> None:
    """Store each of `states` as JSON, within the transaction of `db`."""
    rows = [(key, json.dumps(value)) for key, value in states.items()]
    db.executemany("REPLACE INTO state VALUES (?, ?)", rows)
