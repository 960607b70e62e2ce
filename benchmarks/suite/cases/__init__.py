"""One module a flow. Each has `CASES`, whose baselines are in `../dags`."""
