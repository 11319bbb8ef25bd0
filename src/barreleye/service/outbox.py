"""Delivering stored events, in order and with retries."""

import sqlite3
import threading
from abc import ABC, abstractmethod
from contextlib import suppress

from barreleye.analytics.events import Record
from barreleye.progress import log
from barreleye.service.event_log import EventLog

MAX_BACKLOG = 10_000  # events that wait for one receiver; the oldest are dropped
MAX_ATTEMPTS = 8  # for an event that is answered with an error
_FIRST_DELAY, _MAX_DELAY = 0.5, 30.0


class DeliveryError(Exception):
    """An event was not accepted. `attempts` is its limit of attempts, or None for no limit.

    `retry_after` is the least delay before the next attempt, in seconds.
    """

    def __init__(self, message: str, attempts: int | None = None, retry_after: float = 0) -> None:
        super().__init__(message)
        self.attempts, self.retry_after = attempts, retry_after


class Outbox(threading.Thread, ABC):
    """One receiver's queue: a cursor in the event log, which survives a restart.

    Delivery is at least once, so a receiver recognizes a duplicate by the event's `id`.
    """

    def __init__(self, event_log: EventLog, name: str, key: str) -> None:
        super().__init__(name=name, daemon=True)
        self.error_message: str | None = None
        self.dropped = 0
        self._event_log, self._database, self._key = event_log, event_log.database, f"sent/{key}"
        self._cursor = self._database.read_state(self._key, event_log.get_last_id())
        self._database.save_states({self._key: self._cursor})
        self._wake, self._closed = threading.Event(), threading.Event()

    @abstractmethod
    def send_event(self, event: Record) -> None:
        """Return once the receiver has the event, or raise `Undelivered`."""

    def refresh(self) -> None:
        """Called before events are sent, and at least once a second."""

    def notify(self) -> None:
        self._wake.set()

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        self.join(2.0)

    def get_status(self) -> Record:
        waiting = min(self._event_log.get_last_id() - self._cursor, MAX_BACKLOG)
        return {
            "name": self.name,
            "problem": self.error_message,
            "waiting": waiting,
            "dropped": self.dropped,
        }

    def report_error(self, error_message: str | None) -> None:
        """Set `error_message`, and log when the receiver fails or recovers."""
        if error_message != self.error_message and not self._closed.is_set():
            log.warning("%s: %s.", self.name, error_message or "working again")
        self.error_message = error_message

    def run(self) -> None:
        failures = rejections = 0
        while not self._closed.is_set():
            self._wake.clear()
            try:
                self.refresh()
                for event in self._list_pending():
                    self.send_event(event)
                    self._advance_cursor(event["id"])
                    failures = rejections = 0
                    self.report_error(None)
                    self._wake.set()
                self._wake.wait(1.0)
            except DeliveryError as error:
                self.report_error(str(error))
                failures, rejections = failures + 1, rejections + (error.attempts is not None)
                if error.attempts is not None and rejections >= error.attempts:
                    self.dropped, failures, rejections = self.dropped + 1, 0, 0
                    self._advance_cursor(event["id"])
                else:
                    self._closed.wait(max(self.get_retry_delay(failures), error.retry_after))
            except sqlite3.Error:  # the service reports database errors
                self._closed.wait(1.0)
            except Exception as error:  # the events stay queued
                self.report_error(f"failed with {type(error).__name__}; trying again")
                self._closed.wait(_MAX_DELAY)

    def get_retry_delay(self, failures: int) -> float:
        return min(_FIRST_DELAY * 2 ** min(failures - 1, 10), _MAX_DELAY)

    def _list_pending(self) -> list[Record]:
        if (excess := self._event_log.get_last_id() - self._cursor - MAX_BACKLOG) > 0:
            self.dropped += excess
            self._advance_cursor(self._cursor + excess)
        return self._event_log.list_events(20, after=self._cursor)

    def _advance_cursor(self, id: int) -> None:
        self._cursor = id
        with suppress(sqlite3.Error):
            self._database.save_states({self._key: id})
