"""What the hand-written news DAGs share.

The functions restate those of the packages, which cannot be imported without the provider, so
every contender does the same work for a row. The suite compares rows, so they cannot drift apart.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

NAMES = {
    "person": ["Captain Nemo", "Phileas Fogg", "Ebenezer Scrooge", "Jane Eyre", "Dr. Jekyll"],
    "place": ["Lilliput", "Laputa", "Middlemarch", "Treasure Island", "Casterbridge"],
    "company": [
        "Brobdingnag Rope Works",
        "Nautilus Kelp Foods",
        "Lagado Sunbeams",
        "Tellson's Bank",
    ],
}
KEYS = ["person", "company", "place"]
SIMILARITY, LEAST_WORDS = 0.7, 5

UNSEEN = ["head", "script", "style", "template", "noscript", "iframe", "svg"]
BLOCKS = (
    "address, article, aside, blockquote, caption, dd, details, div, dt, figcaption, footer, form, "
    "h1, h2, h3, h4, h5, h6, header, hr, li, main, nav, p, pre, section, summary, table, tr"
)
GAPS = "br, option, td, th"
PARAGRAPH_END = "\N{PARAGRAPH SEPARATOR}"


@dataclass(frozen=True)
class Files:
    """The paths that the example reads and writes, given the same run parameters."""

    crawl: Path
    report: Path

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> "Files":
        folder = Path(params["folder"])
        (folder / "mentions").mkdir(exist_ok=True)
        crawl = folder / f"crawl_{params['articles']}.parquet"
        return cls(crawl, folder / "mentions" / "baseline.parquet")


library = cache(import_module)


def plain_text(html: str) -> str:
    page = library("selectolax.lexbor").LexborHTMLParser(html)
    page.strip_tags(UNSEEN, recursive=True)
    for selector, mark in ((BLOCKS, PARAGRAPH_END), (GAPS, " ")):
        for element in page.css(selector):
            element.insert_before(mark)
            element.insert_after(mark)
    blocks = (" ".join(block.split()) for block in page.root.text().split(PARAGRAPH_END))
    return "\n\n".join(filter(None, blocks))


def is_copy(texts: Sequence[str]) -> Any:
    similar = library("similar_texts")
    return similar.like_earlier(similar.shingles(texts), SIMILARITY)


def sentences(text: str) -> list[str]:
    return list(filter(None, map(str.strip, library("sentencex").segment("en", text))))


def collapse_spaces(text: str) -> str:
    return " ".join(text.split())


def has_words(text: str) -> bool:
    return len(text.split(maxsplit=LEAST_WORDS)) >= LEAST_WORDS


def tokens(text: str) -> list[str]:
    if not text.isascii():
        return " ".join(token_boundary().split(text)).split()
    found = []
    for piece in text.split():
        if piece.isalnum():
            found.append(piece)
        else:
            found += filter(None, token_boundary().split(piece))
    return found


@cache
def token_boundary() -> Any:
    return library("regex").compile(r"(?V1w)\b|(?=['\u2019]s\b)")


def delimited(words: Iterable[str]) -> str:
    return " " + "\n ".join(words) + "\n"


@cache
def automaton(entity: str) -> Any:
    aho = library("ahocorasick_rs")
    spellings = [delimited(tokens(name)) for name in NAMES[entity]]
    return aho.AhoCorasick(spellings, matchkind=aho.MatchKind.LeftmostLongest)


def finder(entity: str) -> Callable[[Iterable[str]], list[str]]:
    names = NAMES[entity]

    def find(words: Iterable[str]) -> list[str]:
        matches = automaton(entity).find_matches_as_indexes(delimited(words))
        return list({names[index]: None for index, _, _ in matches}) if matches else []

    return find


STEPS = (
    *((name,) for name in ("remove_markup", "drop_copies", "split_sentences")),
    *((name,) for name in ("collapse_spaces", "keep_long", "split_tokens")),
    *((name, entity) for entity in NAMES for name in ("find", "keep_found")),
    ("keep_business",),
    ("count_mentions",),
)
"""In written order: a function of `news_polars`, and its arguments after the rows."""
