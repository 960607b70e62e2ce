"""The task that ends each run of a flow, and its trigger."""
