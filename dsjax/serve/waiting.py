"""The scheduler's queue of sequences that have no request slot. Plain Python: no arrays."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator


class WaitingQueue[Item]:
    """A FIFO queue for each group. Groups are ordered by their running count, and then by arrival."""

    def __init__(self) -> None:
        self._queues: OrderedDict[Hashable, OrderedDict[Item, None]] = OrderedDict()
        self._length = 0  # a counter, so that other threads can read it

    def __len__(self) -> int:
        return self._length

    def append(self, item: Item, group: Hashable) -> None:
        queue = self._queues.setdefault(group, OrderedDict())
        self._length += item not in queue
        queue[item] = None

    def prepend(self, item: Item, group: Hashable) -> None:
        self.append(item, group)
        self._queues[group].move_to_end(item, last=False)
        self._queues.move_to_end(group, last=False)

    def discard(self, item: Item, group: Hashable) -> None:
        if item in self._queues.get(group, ()):
            del self._queues[group][item]
            self._length -= 1
            if not self._queues[group]:
                del self._queues[group]

    def iterate_fairly(self, running_counts: Counter[Hashable]) -> Iterator[Item]:
        """Yields items in admission order, as if each were admitted. The queue must not change meanwhile."""
        heap = [
            (running_counts[group], index, iter(queue)) for index, (group, queue) in enumerate(self._queues.items())
        ]
        heapq.heapify(heap)
        while heap:
            count, index, items = heapq.heappop(heap)
            if (item := next(items, None)) is not None:
                yield item
                heapq.heappush(heap, (count + 1, index, items))
