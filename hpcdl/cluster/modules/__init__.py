"""Reads environment modules, and writes hpcdl's own."""
