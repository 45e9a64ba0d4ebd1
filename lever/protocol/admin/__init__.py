"""Declarations of the admin methods, one module per area, so that a command imports only its own."""
