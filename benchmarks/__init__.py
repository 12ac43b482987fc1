"""Speed and memory of dplib beside its peers."""
