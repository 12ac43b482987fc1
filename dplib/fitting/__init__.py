"""Private training of any PyTorch model, from Python: `fit`, or `PrivateLoop` in your loop."""
