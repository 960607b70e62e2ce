"""A seeded, made-up news crawl, in which several sites print each report with small changes."""

import random
from collections.abc import Iterator, Sequence
from html import escape

import pyarrow as pa

COPIES_A_REPORT = 3
BLOCK_ROWS = 10_000
PAGES = pa.schema(dict.fromkeys(("url", "section", "html"), pa.string()))
SECTIONS = ("business", "politics", "sport", "culture", "science")
SITES = ("courier", "gazette", "herald", "lantern", "packet")
SENTENCES = (
    "{who} met {firm} in {where} to talk about {n} shares.",
    "{who} said that {firm} would hire {n} people in {where}.",
    "{who} ordered {n} crates from {firm} for a fair in {where}.",
    "{who} counted {n} visitors in {where} & expects {m} more.",
    "{who} sent {n} copies of {m} letters about {firm}.",
    "About {n} tickets were sold, {m} more than last year.",
    "Sales rose by {n} pounds to {m} after the rain.",
    "More follows.",
)
PAGE = (
    "<html><head><title>The {site}</title><style>p {{ margin: 0 }}</style></head><body>"
    "<script>count({visit})</script><h1>Report {report}</h1>{body}<footer>The {site}</footer>"
    "</body></html>"
)


def make_pages(
    count: int,
    persons: Sequence[str],
    places: Sequence[str],
    companies: Sequence[str],
    seed: int = 0,
) -> Iterator[pa.Table]:
    rng = random.Random(seed)

    def sentence() -> str:
        made = rng.choice(SENTENCES).format(
            who=rng.choice(persons) if rng.random() < 0.8 else "The harbour master",
            where=rng.choice(places) if rng.random() < 0.8 else "the capital",
            firm=rng.choice(companies) if rng.random() < 0.2 else "a supplier",
            n=rng.randrange(2, 1_000_000),
            m=rng.randrange(2, 1_000_000),
        )
        return escape(made)

    for start in range(0, max(count, 1), BLOCK_ROWS):
        numbers = range(start, min(start + BLOCK_ROWS, count))
        reports = [(n, [sentence() for _ in range(16)]) for n in numbers[::COPIES_A_REPORT]]
        pages = [_page(rng, number, *rng.choice(reports)) for number in numbers]
        yield pa.Table.from_pylist(pages, PAGES)


def _page(rng: random.Random, number: int, report: int, sentences: list[str]) -> dict[str, str]:
    # A site may cut the last sentence, and files the report where it likes.
    site, kept = rng.choice(SITES), sentences[: rng.choice((15, 16))]
    body = "".join(f"<p>{' '.join(kept[start : start + 4])}</p>" for start in range(0, 16, 4))
    return {
        "url": f"https://{site}.example/{report}/{number}",
        "section": rng.choice(SECTIONS),
        "html": PAGE.format(site=site, visit=number, report=report, body=body),
    }
