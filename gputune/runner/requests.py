"""The queue in front of a pool of workers."""

import heapq
import itertools
import threading
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, order=True)
class Ticket(Generic[T]):
    urgency: int  # the negated priority
    arrival: int  # a counter: clocks tie, and step backwards
    payload: T = field(compare=False)


class RequestQueue(Generic[T]):
    """Higher priorities first, and equal ones in order of arrival."""

    def __init__(self) -> None:
        self._heap: list[Ticket[T]] = []
        self._arrivals = itertools.count()
        self._changed = threading.Condition()
        self._closed = False

    def put(self, payload: T, priority: int = 0) -> bool:
        """False if the queue is closed."""
        with self._changed:
            return self.put_back(Ticket(-priority, next(self._arrivals), payload))

    def put_back(self, ticket: Ticket[T]) -> bool:
        """Return a request to its old place."""
        with self._changed:
            if not self._closed:
                heapq.heappush(self._heap, ticket)
                self._changed.notify()
            return not self._closed

    def get(self) -> Ticket[T] | None:
        """Waits for a request. None once the queue is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._heap or self._closed)
            return heapq.heappop(self._heap) if self._heap else None

    def close(self) -> list[T]:
        """Returns the requests that were still waiting."""
        with self._changed:
            self._closed = True
            waiting, self._heap = self._heap, []
            self._changed.notify_all()
        return [ticket.payload for ticket in waiting]
