"""The trainer adapters, one per stage."""
