"""The one private training loop, which serves every workload."""
