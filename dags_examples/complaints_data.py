"""Seeded, made-up posts about products, and the catalogue of the products that we sell."""

import os
import random
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

PRODUCTS_ON_THE_MARKET = 3000
PRODUCTS_IN_CATALOGUE = 500
TAGGED_SHARE = 0.9
"""With a sixth of the market in the catalogue, 15% of the posts are about our products."""

KINDS = ("kettle", "headset", "blender", "backpack", "router", "lamp", "keyboard", "toaster")
OPENINGS = (
    "Got my new {kind} {days} days ago.",
    "Quick update on the {kind} after {days} days:",
    "So I finally unboxed the {kind},",
    "Day {days} with this {kind}.",
    "Ordered the {kind} for ${price} last week and",
    "Anyone else using this {kind}?",
)
OPINIONS = (
    "I absolutely love it, best purchase this year!",
    "It works really well and looks great.",
    "Honestly impressed, the quality is excellent :)",
    "Not bad at all for ${price}.",
    "Setup was easy, and support was friendly and helpful.",
    "It is smaller than in the pictures.",
    "It comes in a plain box with a cable and a manual.",
    "It broke after {days} days, what a terrible waste of money.",
    "The design is nice but the battery is AWFUL.",
    "Really disappointed, it is noisy and feels cheap.",
    'Their "support" ignored me twice, worst service ever!!',
    "Not happy, it arrived late and damaged :(",
)
CLOSINGS = (
    "",
    "Will post photos tomorrow.",
    "Order {order}, in case the shop reads this.",
    "Using it about {days} times a week.",
    "Paid ${price} including delivery.",
)


def ensure_data(folder: Path, posts: int, file_format: str, distinct_share: float = 1.0) -> Path:
    """Writes the catalogue and the posts unless they are there, and returns the posts' path."""
    catalogue_path = folder / "products.parquet"
    posts_path = folder / f"posts_{posts}.{file_format}"
    if not catalogue_path.exists():
        _write_whole(_catalogue(), catalogue_path)
    if not posts_path.exists():
        _write_whole(_posts(posts, distinct_share), posts_path)
    return posts_path


def _kind_of(product_id: int) -> str:
    return KINDS[product_id % len(KINDS)]


def _catalogue() -> pa.Table:
    rng = random.Random(1)
    ids = sorted(rng.sample(range(PRODUCTS_ON_THE_MARKET), PRODUCTS_IN_CATALOGUE))
    return pa.table(
        {
            "product_id": ids,
            "name": [f"{_kind_of(id_).title()} {id_}" for id_ in ids],
            "price": [rng.randrange(15, 300) for _ in ids],
        }
    )


def _posts(count: int, distinct_share: float) -> pa.Table:
    rng = random.Random(2)
    distinct: dict[str, None] = {}
    while len(distinct) < count * distinct_share:
        distinct[_text(rng)] = None
    texts = list(distinct)
    texts += rng.choices(texts, k=count - len(texts))  # reposts
    rng.shuffle(texts)
    authors = [f"user{rng.randrange(100_000)}" for _ in texts]
    return pa.table({"post_id": range(count), "author": authors, "text": texts})


def _text(rng: random.Random) -> str:
    product_id = rng.randrange(PRODUCTS_ON_THE_MARKET)
    tag = f"#SKU{product_id}" if rng.random() < TAGGED_SHARE else ""
    parts = (rng.choice(OPENINGS), *rng.sample(OPINIONS, rng.randint(1, 2)), rng.choice(CLOSINGS))
    return " ".join(filter(None, (*parts, tag))).format(
        kind=_kind_of(product_id),
        days=rng.randint(2, 30),
        price=rng.randrange(15, 300),
        order=rng.randrange(100_000, 1_000_000),
    )


def _write_whole(table: pa.Table, path: Path) -> None:
    """An interrupted write must not leave a file that the next run takes for complete."""
    writers = {".csv": pyarrow.csv.write_csv, ".parquet": pyarrow.parquet.write_table}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    writers[path.suffix](table, partial)
    with suppress(FileExistsError):  # Another run got there first, and may be reading its file.
        path.hardlink_to(partial)
    partial.unlink()
