"""The `[flowopt]` section of Airflow's configuration."""

import os
from datetime import timedelta

from airflow.sdk import conf

from airflow_flowopt.runtime.program import Limits


def optimizes() -> bool:
    return bool(conf.getboolean("flowopt", "optimize", fallback=True))


def disabled_rules() -> list[str]:
    return [name for part in _text("disabled_rules").split(",") if (name := part.strip())]


def store_url() -> str:
    home = os.environ.get("AIRFLOW_HOME", "~/airflow")
    url = _text("store") or os.path.join(home, "flowopt")
    return url if "://" in url else os.path.abspath(os.path.expanduser(url))


def recovery_policies() -> str:
    url = _text("recovery_policies")
    return url if not url or "://" in url else os.path.abspath(os.path.expanduser(url))


def limits() -> Limits:
    workers = conf.getint("flowopt", "workers", fallback=0) or 0
    group = str(conf.get("flowopt", "core_group", fallback="machine"))
    return Limits(max(workers, 0), _text("memory_limit"), _text("cache_size"), group)


def machines() -> int:
    return max(conf.getint("flowopt", "machines", fallback=1) or 1, 1)


def retention() -> timedelta:
    return timedelta(days=max(conf.getfloat("flowopt", "retention_days", fallback=7) or 0, 0))


def _text(option: str) -> str:
    return str(conf.get("flowopt", option, fallback="") or "")
