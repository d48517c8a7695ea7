"""The loop, the stage protocol, batching and schedules."""
