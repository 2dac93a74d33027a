"""What every front end shares: settings, start-up, process sets and collectives."""
