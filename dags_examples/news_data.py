"""A seeded, made-up news crawl, in which several sites print each report with small changes."""

import os
import random
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

COPIES_A_REPORT = 3
SECTIONS = ("business", "politics", "sport", "culture", "science")
SITES = ("courier", "gazette", "herald", "lantern", "packet")
SENTENCES = (
    "{who} met {firm} in {where} on day {n} of the talks.",
    "{who} said that {firm} would hire {n} people in {where}.",
    "{who} ordered {n} crates from {firm} for a fair in {where}.",
    "{who} counted {n} visitors in {where} & expects {m} more.",
    "{who} spent {n} hours reading {m} letters about {firm}.",
    "About {n} tickets were sold, {m} more than last year.",
    "Prices rose by {n} pence after {m} days of rain.",
    "More follows.",
)
PAGE = (
    "<html><head><title>The {site}</title><style>p {{ margin: 0 }}</style></head><body>"
    "<script>count({visit})</script><h1>Report {report}</h1>{body}<footer>The {site}</footer>"
    "</body></html>"
)


def ensure_crawl(
    folder: Path,
    articles: int,
    persons: Sequence[str],
    places: Sequence[str],
    companies: Sequence[str],
) -> None:
    path = folder / f"crawl_{articles}.parquet"
    if path.exists():
        return
    rng = random.Random(3)

    def sentence() -> str:
        return rng.choice(SENTENCES).format(
            who=rng.choice(persons) if rng.random() < 0.8 else "The harbour master",
            where=rng.choice(places) if rng.random() < 0.8 else "the capital",
            firm=rng.choice(companies) if rng.random() < 0.2 else "a supplier",
            n=rng.randrange(2, 1000),
            m=rng.randrange(2, 1000),
        )

    reports = [[sentence() for _ in range(16)] for _ in range(articles // COPIES_A_REPORT + 1)]
    pages = [_page(rng, number, reports) for number in range(articles)]
    # An interrupted write must not leave a file that the next run takes for complete.
    folder.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    pyarrow.parquet.write_table(pa.Table.from_pylist(pages), partial)
    with suppress(FileExistsError):  # Another run got there first, and may be reading its file.
        path.hardlink_to(partial)
    partial.unlink()


def _page(rng: random.Random, number: int, reports: Sequence[Sequence[str]]) -> dict[str, str]:
    report, site = rng.randrange(len(reports)), rng.choice(SITES)
    # A site may cut the last sentence, and files the report where it likes.
    kept = [escape(sentence) for sentence in reports[report][: rng.choice((15, 16))]]
    body = "".join(f"<p>{' '.join(kept[start : start + 4])}</p>" for start in range(0, 16, 4))
    return {
        "url": f"https://{site}.example/{report}/{number}",
        "section": rng.choice(SECTIONS),
        "html": PAGE.format(site=site, visit=number, report=report, body=body),
    }
