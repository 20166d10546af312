"""Routers: rows whose destinations change at every call."""
