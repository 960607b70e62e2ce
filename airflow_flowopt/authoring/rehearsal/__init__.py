"""Runs a flow with harmless stand-ins for its ends: `Flow.test` and `flowopt verify`."""
