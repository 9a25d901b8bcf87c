"""The processes in which the peers are timed."""
