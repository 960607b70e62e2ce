"""What the machine can give a task, and how the tasks on it share that."""
