"""The collectives on any array type, and the handles of those in flight."""
