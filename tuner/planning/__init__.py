"""Memory estimates and the choices made from them."""
