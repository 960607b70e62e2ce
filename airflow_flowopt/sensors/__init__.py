"""How each run of a flow ends: the sensor, its trigger, and the task that stands in for it."""
