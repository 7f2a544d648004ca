"""Finds the fastest kernel for a product by timing, and remembers it."""
