"""The engines that run relational steps."""
