"""`hpcdl selftest`: checks this installation on this hardware, in jobs of its own."""
