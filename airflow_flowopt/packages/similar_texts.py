"""Finds the texts that are like an earlier one, without comparing every pair.

A text is a set of shingles: the 64-bit hashes of its runs of three words. Put all shingles in one
order, the rarest first. Two similar sets must then share some near the start of both, so only
those prefixes are indexed, and what many texts hold is left out. This is the prefix filter of
similarity joins. It misses no pair, and each pair that it proposes is compared in full.

It imports nothing of this package, so that the benchmarks' baselines can run the same code.
"""

import mmap
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[Any]

# Few enough to work on within the processor's cache.
_BLOCK_CHARACTERS = 60_000
# Odd, so that multiplying loses no bits. One for each place in a shingle, and one for letters.
_FACTORS = (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9)
_BASE = 0xD6E8FEB86659FD95
_PADDING = len(_FACTORS) - 1
# Prefixes are so long that similar sets share this many members in them, which chance seldom does.
_SHARED = 3
_BLOCK_SETS, _BLOCK_MEMBERS = 2**12, 2**17
_RARITY_BITS, _MOST_COUNTER_BITS = 20, 22
_BUCKET_BITS, _MOST_MATCHES = 3, 2**17
_LOW = np.uint64(2**32 - 1)


def shingles(texts: Iterable[str | None]) -> Iterator[tuple[Numbers, Numbers]]:
    """In blocks: the sets, each sorted, one after another; and their sizes. Case does not count."""
    block, characters = [], 0
    for text in texts:
        block.append((text or "").casefold())
        if (characters := characters + len(block[-1]) + 1) > _BLOCK_CHARACTERS:
            yield _shingles(block)
            block, characters = [], 0
    if block:
        yield _shingles(block)


def _shingles(texts: Sequence[str]) -> tuple[Numbers, Numbers]:
    words, starts = _words(f" {' '.join(texts)} ")
    ends = np.cumsum([len(text) + 1 for text in texts])
    counts = np.diff(np.searchsorted(starts, ends), prepend=0)
    # With zeros after each text's words, a text that is too short still has one shingle.
    numbers = np.arange(len(texts))
    padded = np.zeros(len(words) + _PADDING * (len(texts) + 1), np.uint64)
    padded[np.arange(len(words)) + _PADDING * np.repeat(numbers, counts)] = words
    runs = np.correlate(padded, np.array(_FACTORS, np.uint64))
    firsts = np.cumsum(counts) - counts + _PADDING * numbers
    sizes = np.maximum(counts - _PADDING, np.minimum(counts, 1))
    return _as_sets(runs[_spans(firsts, sizes)], sizes)


def like_earlier(blocks: Iterable[tuple[Numbers, Numbers]], similarity: float) -> Numbers:
    """Whether each set has this Jaccard index with an earlier one that is itself like none.

    The sets come as `shingles` gives them. An empty set is like no other.
    """
    with TemporaryFile() as file:
        all_sizes = [np.zeros(0, np.int64)]
        for members, sizes in blocks:
            file.write(members.data)
            all_sizes.append(sizes)
        file.write(bytes(8))  # An empty file cannot be mapped.
        file.flush()
        return _Sets(file.fileno(), np.concatenate(all_sizes), similarity).flags()


class _Sets:
    def __init__(self, file: int, sizes: Numbers, similarity: float) -> None:
        members = np.frombuffer(mmap.mmap(file, 0, access=mmap.ACCESS_READ), np.uint64)
        self._file, self._members, self._sizes, self._similarity = file, members, sizes, similarity
        self._bounds = np.concatenate([[0], sizes.cumsum()])
        overlaps = np.ceil(sizes * similarity - 1e-6).astype(np.int64)
        self._prefix_sizes = np.minimum(sizes - overlaps + _SHARED, sizes)
        self._least_shared = np.minimum(overlaps, _SHARED)
        # Members share counters. Any order gives the same answer, and a rough one is as quick.
        self._counts = np.zeros(2 ** min(len(members).bit_length(), _MOST_COUNTER_BITS), np.uint32)
        for start in range(0, len(members), _BLOCK_MEMBERS):
            np.add.at(self._counts, self._counter(members[start:][:_BLOCK_MEMBERS]), np.uint32(1))
        np.minimum(self._counts, 2**_RARITY_BITS - 1, out=self._counts)

    def flags(self) -> Numbers:
        index, flags = self._index(), np.zeros(len(self._sizes), np.bool_)
        for block in self._blocks():
            entries = self._entries(block[~flags[block]])
            while len(entries):
                taken = index.affordable(entries)
                rows, others, shared = index.later_matches(entries[:taken])
                is_proposed = shared >= self._least_shared[rows]
                self._compare(rows[is_proposed], others[is_proposed], flags)
                # The first of many copies has flagged the rest, which need no search of their own.
                entries = entries[taken:][~flags[_rows(entries[taken:])]]
        return flags

    def _compare(self, rows: Numbers, others: Numbers, flags: Numbers) -> None:
        members = self._members
        bounds = (self._bounds[each] for each in (rows, rows + 1, others, others + 1))
        for row, other, a, b, c, d in np.stack([rows, others, *bounds], 1).tolist():
            if not (flags[row] or flags[other]):
                # It may lie anywhere. Where memory is short, a map would read far around it.
                later = np.frombuffer(os.pread(self._file, 8 * (d - c), 8 * c), np.uint64)
                both = np.concatenate([members[a:b], later])
                flags[other] = _jaccard(both) >= self._similarity

    def _index(self) -> "_Index":
        entries, filled = np.empty(self._prefix_sizes.sum(), np.uint64), 0
        for block in self._blocks():
            more = self._entries(block)
            entries[filled : filled + len(more)] = more
            filled += len(more)
        return _Index(entries)

    def _entries(self, rows: Numbers) -> Numbers:
        """For each member of these sets' prefixes: 32 bits of it, and below them the row."""
        sizes, prefix_sizes = self._sizes[rows], self._prefix_sizes[rows]
        members = self._members[_spans(self._bounds[rows], sizes)]
        keys = (np.arange(len(rows), dtype=np.uint64) << _RARITY_BITS).repeat(sizes)
        keys |= self._counts.take(self._counter(members))
        keys = keys << 32 | members & _LOW
        keys.sort()
        prefixes = keys[_spans(sizes.cumsum() - sizes, prefix_sizes)]
        # A prefix has the lowest of equally rare members, which must spread over all buckets.
        scattered = prefixes * np.uint64(_BASE) << 32
        entries: Numbers = scattered | rows.astype(np.uint64).repeat(prefix_sizes)
        return entries

    def _blocks(self) -> Iterator[Numbers]:
        start = 0
        while start < len(self._sizes):
            end = int(self._bounds.searchsorted(self._bounds[start] + _BLOCK_MEMBERS))
            end = min(end, start + _BLOCK_SETS, len(self._sizes))
            yield np.arange(start, end)
            start = end

    def _counter(self, members: Numbers) -> Numbers:
        return members.view(np.int64) & (len(self._counts) - 1)


class _Index:
    """Sorted entries in small buckets, since a binary search would miss the cache at each step."""

    def __init__(self, entries: Numbers) -> None:
        entries.sort()
        bits = max(len(entries).bit_length() - _BUCKET_BITS, 1)
        self._entries, self._shift = entries, 64 - bits
        firsts = np.arange(2**bits, dtype=np.uint64) << self._shift
        self._bounds = np.append(entries.searchsorted(firsts), len(entries))

    def affordable(self, entries: Numbers) -> int:
        """How many of these to look up at once: all those of one row or more."""
        rows, (_, sizes) = _rows(entries), self._buckets(entries)
        last = min(int(sizes.cumsum().searchsorted(_MOST_MATCHES)), len(rows) - 1)
        return int(rows.searchsorted(rows[last], "right"))

    def later_matches(self, entries: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """In order: the rows of these entries, later rows that match, and how often they do."""
        starts, sizes = self._buckets(entries)
        ours, theirs = entries.repeat(sizes), self._entries.take(_spans(starts, sizes))
        matches = np.flatnonzero((theirs > ours) & (theirs <= ours | _LOW))
        pairs, counts = np.unique(ours[matches] << 32 | theirs[matches] & _LOW, return_counts=True)
        return _rows(pairs >> 32), _rows(pairs), counts

    def _buckets(self, entries: Numbers) -> tuple[Numbers, Numbers]:
        buckets = (entries >> self._shift).view(np.int64)
        starts = self._bounds.take(buckets)
        return starts, self._bounds.take(buckets + 1) - starts


def _rows(entries: Numbers) -> Numbers:
    return (entries & _LOW).view(np.int64)


def _jaccard(both: Numbers) -> float:
    both.sort()
    common = int(np.count_nonzero(both[1:] == both[:-1]))
    return common / (len(both) - common)


def _spans(starts: Numbers, sizes: Numbers) -> Numbers:
    """The positions in these stretches, one stretch after another."""
    ends = sizes.cumsum()
    positions: Numbers = (starts + sizes - ends).repeat(sizes)
    return positions + np.arange(len(positions))


def _as_sets(hashes: Numbers, sizes: Numbers) -> tuple[Numbers, Numbers]:
    ends = np.cumsum(sizes)
    starts, ends = (ends - sizes)[sizes > 0], ends[sizes > 0]
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        hashes[start:end].sort()
    is_new = np.ones(len(hashes), np.bool_)
    is_new[1:] = hashes[1:] != hashes[:-1]
    is_new[starts] = True
    distinct = np.zeros_like(sizes)
    distinct[sizes > 0] = np.add.reduceat(is_new, starts, dtype=np.int64)
    return hashes[is_new], distinct


def _words(text: str) -> tuple[Numbers, Numbers]:
    """The hash of each word, and where it starts, of a text with a space at both ends."""
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    letters = _letters(int(codes.max()).bit_length()).take(codes)
    in_word = letters != 0
    starts = np.flatnonzero(in_word[1:] > in_word[:-1]) + 1
    powers, inverses = _powers(len(codes).bit_length())
    letters *= powers[: len(codes)]
    return _mixed(np.add.reduceat(letters, starts) * inverses[starts]), starts


@lru_cache(21)
def _letters(bits: int) -> Numbers:
    """By code point: a hash, or 0 for what is no part of a word."""
    codes = np.arange(min(2**bits, 0x110000), dtype=np.uint32)
    letters = np.zeros(len(codes), np.uint64)
    for run in re.finditer(r"\w+", codes.tobytes().decode("utf-32-le", "surrogatepass")):
        letters[run.start() : run.end()] = _mixed(np.arange(*run.span(), dtype=np.uint64))
    return letters


@lru_cache(4)
def _powers(bits: int) -> tuple[Numbers, Numbers]:
    up, down = (np.full(2**bits, pow(_BASE, sign, 2**64), np.uint64).cumprod() for sign in (1, -1))
    return up, down


def _mixed(hashes: Numbers) -> Numbers:
    for factor in _FACTORS[:2]:
        hashes = (hashes ^ (hashes >> 32)) * np.uint64(factor)
    hashes ^= hashes >> 32
    return hashes
