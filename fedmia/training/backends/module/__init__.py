"""Any `nn.Module`, one model at a time."""
