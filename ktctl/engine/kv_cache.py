"""Which pages of the KV cache, and which recurrent state, belong to which sequence. Holds no tensors.

A recurrent state or a sliding window can be continued only where it was saved: at the sequence's end, at the
snapshot that a pass leaves shortly before that, and at checkpoints, which are copies in RAM.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Literal

from ktctl.engine.page_pool import DROPPED, PagePool
from ktctl.engine.spec import (
    MAX_CHECKPOINTS,
    PAGE_TOKENS,
    SNAPSHOT_MARGIN,
    STATES_PER_CACHE,
    CacheSizes,
    pages_for,
)

NO_STATE = 0  # this row of the recurrent state belongs to no sequence
# Pages go to RAM this many at a time, so that a copy is large enough to fill the bus.
_PARKED_PAGES = 16

Store = Literal["pages", "window_pages", "states"]
Saved = Sequence[Any]  # arrays in RAM, each with a row for every page or state


@dataclass(frozen=True, eq=False)
class Checkpoint:
    length: int
    state: Saved
    window: Saved
    is_mapped: bool = False  # from a file, which takes none of the planned RAM


@dataclass
class Cache:
    length: int = 0
    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)  # of the sliding-window layers
    state: int = NO_STATE  # its snapshot is in the next row
    snapshot_length: int = 0
    checkpoints: list[Checkpoint] = field(default_factory=list)  # the shortest first
    parked: dict[int, Saved] = field(default_factory=dict)  # the pages after `pages`, by their first place
    mapped: set[int] = field(default_factory=set)  # of `parked`, those from a file


class KvCacheManager:
    """A cache holds one sequence's attention state. A runner adds the storage, and the `_rows` methods."""

    def __init__(self, sizes: CacheSizes) -> None:
        self.sizes = sizes
        self.caches: dict[int, Cache] = {}
        self._pool = PagePool(sizes.pages, partial(self.copy_row, "pages"))
        self._window_pool = PagePool(sizes.window_pages, partial(self.copy_row, "window_pages"))
        self._free_states = [1 + STATES_PER_CACHE * index for index in range(sizes.sequences)]
        self._ids = itertools.count()
        self._row_bytes = lru_cache(lambda store: _bytes(self.save_rows(store, [0])))

    def copy_row(self, store: Store, source: int, target: int) -> None:
        raise NotImplementedError

    def save_rows(self, store: Store, rows: Sequence[int]) -> Saved:
        raise NotImplementedError

    def restore_rows(self, store: Store, rows: Sequence[int], saved: Saved) -> None:
        raise NotImplementedError

    @property
    def free_pages(self) -> int:
        return self._pool.num_free

    def cache(self, cache: int) -> Cache:
        if cache not in self.caches:
            raise ValueError(f"there is no cache {cache}")
        return self.caches[cache]

    def shortage(self, growth: Mapping[int, int]) -> Store | None:
        """What is lacking for these caches to take so many more tokens each."""
        caches = [(self.cache(cache), count) for cache, count in growth.items()]
        if not self._has_states(sum(cache.state == NO_STATE for cache, _ in caches)):
            return "states"
        return None if self._pool.has_room((c.pages, c.length, count) for c, count in caches) else "pages"

    def shortage_for_copy(self, source: int, length: int) -> Store | None:
        parked = pages_for(self.resumable(source, length)) - len(self.cache(source).pages)
        return "states" if not self._has_states(1) else "pages" if parked > self.free_pages else None

    def holds(self, cache: int, store: Store) -> bool:
        own = self.cache(cache)
        return bool(own.pages) if store == "pages" else own.state != NO_STATE

    def is_parked(self, cache: int) -> bool:
        """If so, it cannot grow: only a copy of it can."""
        own = self.cache(cache)
        return bool(own.parked or (own.length and self.sizes.sequences and own.state == NO_STATE))

    def ram_bytes(self, caches: Iterable[int]) -> int:
        own = list(map(self.cache, caches))
        checkpoints = {
            checkpoint for each in own for checkpoint in each.checkpoints if not checkpoint.is_mapped
        }
        parked = sum(len(each.parked[first][0]) for each in own for first in each.parked.keys() - each.mapped)
        states = sum(self._checkpoint_bytes(checkpoint.length) for checkpoint in checkpoints)
        return states + (parked and parked * self._row_bytes("pages"))

    def resumable(self, cache: int, length: int) -> int:
        """The longest prefix of at most `length` tokens that can be continued."""
        return self._resume_point(self.cache(cache), length)[0]

    def create_cache(self) -> int:
        cache = next(self._ids)
        self.caches[cache] = Cache()
        return cache

    def release_cache(self, cache: int) -> None:
        self._shorten(self.cache(cache), 0)
        del self.caches[cache]

    def truncate(self, cache: int, length: int) -> int:
        """Keep the `resumable` tokens, and return how many they are."""
        own = self.cache(cache)
        length, origin = self._resume_point(own, length)
        self._shorten(own, length)
        if own.state != NO_STATE:
            self._restore(origin, own)
        return length

    def take_back(self, cache: int, count: int) -> None:
        """Drop the wrong guesses that ended the last pass. A runner with a recurrent state adds its part."""
        self._shorten(own := self.cache(cache), own.length - count)

    def copy_prefix(self, source: int, target: int, length: int) -> int:
        """Start the empty `target` with the `resumable` tokens of `source`, if there is room."""
        original, copy = self.cache(source), self.cache(target)
        if copy.length:
            raise ValueError(f"cache {target} is not empty")
        length, origin = self._resume_point(original, length)
        if not length or self.shortage_for_copy(source, length):
            return 0
        self._start(copy)
        copy.length, count = length, pages_for(length)
        copy.checkpoints = [each for each in original.checkpoints if each.length <= length]
        copy.pages = self._pool.share(original.pages[:count])
        while missing := count - len(copy.pages):
            saved = [array[:missing] for array in original.parked[len(copy.pages)]]
            pages = self._pool.take(len(saved[0]))
            self.restore_rows("pages", pages, saved)
            copy.pages += pages
        copy.window_pages = self._window_pool.share(original.window_pages[:count])
        self._restore(origin, copy)
        self.slide_window(copy)
        return length

    def extend(self, cache: Cache, count: int) -> None:
        """Make room for `count` more tokens. More than a margin's worth must leave a snapshot behind."""
        self._start(cache)
        self._pool.extend(cache.pages, cache.length, count)
        if self.sizes.window:
            self._window_pool.extend(cache.window_pages, cache.length, count)
        cache.length += count
        if self.sizes.sequences and count > SNAPSHOT_MARGIN:
            cache.snapshot_length = cache.length - SNAPSHOT_MARGIN

    def slide_window(self, cache: Cache) -> None:
        """After a pass: give back the pages that neither the end nor the snapshot can see."""
        if not self.sizes.window:
            return
        snapshot = self._visible(cache.snapshot_length)
        for index in range(self._visible(cache.length - SNAPSHOT_MARGIN).start):
            if cache.window_pages[index] != DROPPED and index not in snapshot:
                self._window_pool.release([cache.window_pages[index]])
                cache.window_pages[index] = DROPPED

    def checkpoint(self, cache: int, length: int) -> bool:
        """Save the state that ends the `resumable` tokens. False if RAM is short."""
        own = self.cache(cache)
        length, origin = self._resume_point(own, length)
        if not length or isinstance(origin, Checkpoint) or length in (c.length for c in own.checkpoints):
            return True
        if not self._has_ram(self._checkpoint_bytes(length)):
            return False
        if len(own.checkpoints) >= MAX_CHECKPOINTS:
            del own.checkpoints[1]  # the first ends the system prompt, which other conversations share
        own.checkpoints.append(self._save_state(own, length, origin))
        own.checkpoints.sort(key=lambda each: each.length)
        return True

    def park(self, cache: int, store: Store) -> bool:
        """Move its last pages, or its state and window, to RAM. False if RAM is short."""
        own = self.cache(cache)
        if store == "pages":
            first = (len(own.pages) - 1) // _PARKED_PAGES * _PARKED_PAGES
            pages = own.pages[first:]
            if not self.sizes.ram_bytes or not self._has_ram(len(pages) * self._row_bytes("pages")):
                return False
            own.mapped.discard(first)
            own.parked[first] = self.save_rows("pages", pages)
            self._pool.release(pages)
            del own.pages[first:]
            return True
        if not (self.checkpoint(cache, own.snapshot_length) and self.checkpoint(cache, own.length)):
            return False
        self._release_state(own)
        return True

    def drop_from_ram(self, cache: int) -> int:
        """Returns how many tokens are left."""
        own = self.cache(cache)
        own.checkpoints = []
        return self.truncate(cache, len(own.pages) * PAGE_TOKENS)

    def copy_pages_out(self, cache: int) -> Iterator[tuple[int, Saved]]:
        """All of its pages, as `Cache.parked` would hold them."""
        own = self.cache(cache)
        for first in range(0, len(own.pages), _PARKED_PAGES):
            yield first, self.save_rows("pages", own.pages[first : first + _PARKED_PAGES])
        yield from own.parked.items()

    def copy_states_out(self, cache: int) -> Iterator[Checkpoint]:
        """A checkpoint for every point at which it can be continued, the shortest first."""
        own = self.cache(cache)
        lengths = {own.snapshot_length, own.length, *(each.length for each in own.checkpoints)} - {0}
        for wanted in sorted(lengths) if self.sizes.sequences else ():
            length, origin = self._resume_point(own, wanted)
            yield origin if isinstance(origin, Checkpoint) else self._save_state(own, length, origin)

    def _save_state(self, cache: Cache, length: int, row: int) -> Checkpoint:
        window = [cache.window_pages[index] for index in self._visible(length)] if self.sizes.window else []
        state = self.save_rows("states", [row]) if self.sizes.recurrent else ()
        return Checkpoint(length, state, window and self.save_rows("window_pages", window))

    def _visible(self, length: int) -> range:
        """The places of the pages that a sliding-window layer needs to continue from `length`."""
        return range(max(0, length - self.sizes.window) // PAGE_TOKENS, pages_for(length))

    def _has_states(self, count: int) -> bool:
        return not self.sizes.sequences or count <= len(self._free_states)

    def _has_ram(self, size: int) -> bool:
        return self.ram_bytes(self.caches) + size <= self.sizes.ram_bytes

    def _checkpoint_bytes(self, length: int) -> int:
        window = self.sizes.window and len(self._visible(length)) * self._row_bytes("window_pages")
        return window + (self._row_bytes("states") if self.sizes.recurrent else 0)

    def _start(self, cache: Cache) -> None:
        if self.sizes.sequences and cache.state == NO_STATE:
            cache.state = self._free_states.pop()

    def _shorten(self, cache: Cache, length: int) -> None:
        count = pages_for(length)
        for pool, pages in ((self._pool, cache.pages), (self._window_pool, cache.window_pages)):
            pool.release(pages[count:])
            del pages[count:]
        cache.length = length
        cache.checkpoints = [each for each in cache.checkpoints if each.length <= length]
        cache.parked = {first: saved for first, saved in cache.parked.items() if first < count}
        if length < cache.snapshot_length:
            cache.snapshot_length = 0
        if not length:
            self._release_state(cache)

    def _release_state(self, cache: Cache) -> None:
        if cache.state != NO_STATE:
            self._free_states.append(cache.state)
        self._window_pool.release(cache.window_pages)
        cache.state, cache.snapshot_length, cache.window_pages = NO_STATE, 0, []

    def _resume_point(self, cache: Cache, length: int) -> tuple[int, int | Checkpoint]:
        """With the row or the checkpoint that has the state at that point."""
        length = min(length, cache.length)
        if not self.sizes.sequences:
            return length, NO_STATE
        points: list[tuple[int, int | Checkpoint]] = [(0, NO_STATE)]
        if cache.state != NO_STATE:
            visible = self._visible(length)
            is_visible = DROPPED not in cache.window_pages[visible.start : visible.stop]
            if length == cache.length or (is_visible and not self.sizes.recurrent):
                return length, cache.state
            points.append((cache.snapshot_length, cache.state + 1))
        points += [(each.length, each) for each in cache.checkpoints]
        return max((point for point in points if point[0] <= length), key=lambda point: point[0])

    def _restore(self, origin: int | Checkpoint, cache: Cache) -> None:
        if not isinstance(origin, Checkpoint):
            if self.sizes.recurrent and origin != cache.state:
                self.copy_row("states", origin, cache.state)
            return
        if origin.state:
            self.restore_rows("states", [cache.state], origin.state)
        if origin.window:
            visible = self._visible(origin.length)
            self._window_pool.release(cache.window_pages)
            pages = self._window_pool.take(len(visible))
            self.restore_rows("window_pages", pages, origin.window)
            cache.window_pages, cache.snapshot_length = [DROPPED] * visible.start + pages, 0


def _bytes(saved: Saved) -> int:
    return sum(array.nbytes for array in saved)
