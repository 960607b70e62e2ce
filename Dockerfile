# One image for Airflow and Spark, so that tasks and executors have the same Python and packages.
FROM python:3.11-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends default-jre-headless procps \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml requirements.txt README.md LICENSE /source/
COPY airflow_flowopt /source/airflow_flowopt
RUN pip install --no-cache-dir --constraint /source/requirements.txt "/source[examples,spark]"

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 50000 airflow \
    && install --directory --owner airflow /opt/airflow /shared

ENV AIRFLOW_HOME=/opt/airflow \
    SPARK_HOME=/usr/local/lib/python3.11/site-packages/pyspark \
    PYSPARK_PYTHON=/usr/local/bin/python
USER airflow
WORKDIR /home/airflow
