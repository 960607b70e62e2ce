"""Seeded, made-up posts about products, and the catalogue of the products that we sell."""

import random
import zlib
from collections.abc import Iterator
from itertools import islice, permutations
from math import ceil

import pyarrow as pa

PRODUCTS_ON_THE_MARKET = 3000
PRODUCTS_IN_CATALOGUE = 500
TAGGED_SHARE = 0.9
"""With a sixth of the market in the catalogue, 15% of the posts are about our products."""
BLOCK_ROWS = 100_000
POSTS = pa.schema({"post_id": pa.int64(), "author": pa.string(), "text": pa.string()})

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


def _kind_of(product_id: int) -> str:
    return KINDS[product_id % len(KINDS)]


def make_catalogue(seed: int = 0) -> Iterator[pa.Table]:
    rng = random.Random(f"catalogue {seed}")
    ids = sorted(rng.sample(range(PRODUCTS_ON_THE_MARKET), PRODUCTS_IN_CATALOGUE))
    yield pa.table(
        {
            "product_id": ids,
            "name": [f"{_kind_of(id_).title()} {id_}" for id_ in ids],
            "price": [rng.randrange(15, 300) for _ in ids],
        }
    )


def make_posts(count: int, distinct_share: float = 1.0, seed: int = 0) -> Iterator[pa.Table]:
    rng = random.Random(f"posts {seed}")
    new_texts = _distinct_texts(rng, count)
    for start in range(0, max(count, 1), BLOCK_ROWS):
        ids = range(start, min(start + BLOCK_ROWS, count))
        texts = list(islice(new_texts, ceil(len(ids) * distinct_share)))
        if len(texts) < len(ids):
            texts += rng.choices(texts, k=len(ids) - len(texts))  # reposts
            rng.shuffle(texts)
        authors = [f"user{number}" for number in rng.choices(range(100_000), k=len(ids))]
        yield pa.table({"post_id": ids, "author": authors, "text": texts}, schema=POSTS)


def _distinct_texts(rng: random.Random, count: int) -> Iterator[str]:
    # A set of the texts would hold them all. This also turns away a few that are new.
    seen = bytearray(8 * count)
    opinions = (*OPINIONS * (len(OPINIONS) - 1), *map(" ".join, permutations(OPINIONS, 2)))
    choices = (OPENINGS, opinions, CLOSINGS, range(PRODUCTS_ON_THE_MARKET))
    numbers = (range(2, 31), range(15, 300), range(100_000, 1_000_000))
    while True:
        drawn = (rng.choices(each, k=1000) for each in (*choices, *numbers))
        for opening, opinion, closing, product_id, days, price, order in zip(*drawn, strict=True):
            tag = f"#SKU{product_id}" if rng.random() < TAGGED_SHARE else ""
            text = " ".join(filter(None, (opening, opinion, closing, tag))).format(
                kind=_kind_of(product_id), days=days, price=price, order=order
            )
            if not seen[mark := zlib.crc32(text.encode()) % len(seen)]:
                seen[mark] = True
                yield text
