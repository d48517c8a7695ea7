"""The recipe schema, loading, overrides and importers. Never imports torch."""
