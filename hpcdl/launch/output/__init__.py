"""Carries the ranks' output to the console and to files, in whole lines."""
