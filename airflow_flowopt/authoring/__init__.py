"""What an author writes: flows, steps and annotated functions."""
