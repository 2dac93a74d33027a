"""What can be wrong with one node. `preflight/on_node.py` calls each module's `check()`."""
