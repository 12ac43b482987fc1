"""Synthetic households: a few paid statistics, and a diffusion model of a week's shape."""
