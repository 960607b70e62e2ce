"""Whether this machine can talk to Spark, found without loading it."""

import os
import shutil
from importlib.util import find_spec

from airflow_flowopt.engines.spark.cluster import Cluster

_INSTALL = "Install it with: pip install 'airflow-flowopt[spark]'"


def lacking(cluster: Cluster) -> str | None:
    """What is missing, as a sentence."""
    if find_spec("pyspark") is None:
        return f"Spark needs the package pyspark. {_INSTALL}"
    if cluster.mode == "connect":
        return None if find_spec("grpc") else f"Spark Connect needs the package grpcio. {_INSTALL}"
    home = os.environ.get("JAVA_HOME")
    if home and not shutil.which(os.path.join(home, "bin", "java")):
        return f"Spark needs Java 17 or newer, and JAVA_HOME ({home}) holds no bin/java."
    if not home and not shutil.which("java"):
        return (
            "Spark needs Java 17 or newer, and there is no java on PATH. Install it, set "
            "JAVA_HOME, or use a Spark Connect connection, which needs none."
        )
    return None
