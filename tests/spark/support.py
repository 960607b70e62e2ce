"""What shows where a step ran, and how often a function was called."""

import re


def on_spark(here, **settings):
    return here.flow(engines=["spark"], **settings)


def steps_on_spark(log):
    lines = (re.match(r"(\S+): .*\bon spark\b", line) for line in log)
    return {found[1] for found in lines if found} - {"plan"}


def fallbacks(log):
    return [line for line in log if "fell back" in line]


def note(path, value):
    """From any process."""
    with open(path, "a") as file:
        file.write(f"{value}\n")


def noted(path):
    return path.read_text().splitlines() if path.exists() else []
