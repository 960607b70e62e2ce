"""Flow and estimates in, plan and reasons out."""
