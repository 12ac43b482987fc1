"""Federated training: simulated clients, and what each does with the model."""
