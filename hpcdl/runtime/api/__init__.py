"""The calls that every front end exports: `init()`, `shutdown()`, the timeline and the probes."""
