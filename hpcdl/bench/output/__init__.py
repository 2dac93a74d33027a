"""Shows the results to people, as tables and as a plot."""
