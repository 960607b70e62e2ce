"""The Plan tabs of the Airflow UI, and the same view as one page."""
