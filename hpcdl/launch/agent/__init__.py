"""Starts, watches and ends the ranks of one host."""
