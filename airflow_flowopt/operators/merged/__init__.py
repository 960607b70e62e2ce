"""One Airflow task that runs several others, each as if it were a task of its own."""
