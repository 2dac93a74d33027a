"""Site profiles: what they can say, where they are found, and the shipped examples."""
