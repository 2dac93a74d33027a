"""What `hpcdl.keras` needs of the framework under Keras. Each module has the same names."""
