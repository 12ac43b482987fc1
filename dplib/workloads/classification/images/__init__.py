"""Classifiers of images, and of simulated records of two patches."""
