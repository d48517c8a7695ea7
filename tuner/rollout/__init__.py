"""The sampler and its modes."""
