"""Loading, adapters, heads, roles and tiny stand-ins."""
