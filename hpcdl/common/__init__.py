"""What every other package may use: settings, errors, units and the wording of messages."""
