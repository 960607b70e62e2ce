"""The Python that `orders.yaml` names."""


def parcel_size(grams: int) -> str:
    return "letter" if grams <= 500 else "parcel" if grams <= 20_000 else "freight"
