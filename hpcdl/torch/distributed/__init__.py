"""The `torch.distributed` backend, which `hpcdl.torch_backend` registers."""
