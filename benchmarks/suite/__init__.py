"""Six flows under a real scheduler, against three kinds of hand-written DAG."""
