"""What every front end shares. Begin with session.py; api/ has `init()`, ops/ the collectives."""
