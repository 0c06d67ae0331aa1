"""Errors, options, limits and small types that every layer uses."""
