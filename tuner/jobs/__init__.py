"""From a recipe to running ranks: checks, stage order and each rank's entry point."""
