"""Who holds one rank's pages, and which prefixes they spell. Plain Python: no arrays."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


def page_key(before: bytes, tokens: Sequence[int]) -> bytes:
    """Names a page's tokens, and through the key of the page before, all earlier ones."""
    return hashlib.blake2b(array("i", tokens).tobytes(), key=before, digest_size=16).digest()


class PagePool:
    """A page that nobody holds keeps its contents, and its key, until it is the stalest of them and is needed."""

    def __init__(self, pages: int) -> None:
        self._blank = list(reversed(range(pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._holders: Counter[int] = Counter()
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def free_after_holding(self, pages: Iterable[int]) -> int:
        return self.free - sum(page in self._idle for page in pages)

    def count_exclusive(self, pages: Iterable[int]) -> int:
        """Returns how many of `pages` have a reference count of one, so that releasing them frees them."""
        return sum(self._holders[page] == 1 for page in pages)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._pages[self._keys.pop(page)]
        self._holders[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix is useless without its start, so its end goes stale first
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def publish(self, key: bytes, page: int) -> None:
        if key not in self._pages and page not in self._keys:
            self._pages[key], self._keys[page] = page, key

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest prefix that is here."""
        pages = []
        for key in keys:
            if key not in self._pages:
                break
            pages.append(self._pages[key])
        return pages


class Snapshots:
    """Spare rings, each keeping the recent state at the end of a prefix. The least recently used is replaced."""

    def __init__(self, rings: range) -> None:
        self._unused = list(rings)
        self._rings: OrderedDict[bytes, int] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._rings

    def use(self, key: bytes) -> int:
        self._rings.move_to_end(key)
        return self._rings[key]

    def reserve(self, key: bytes) -> int:
        self._rings[key] = self._unused.pop() if self._unused else self._rings.popitem(last=False)[1]
        return self._rings[key]
