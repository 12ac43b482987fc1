"""Simulated data: the samples, and what models are pre-trained on."""
