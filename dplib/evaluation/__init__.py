"""Analyses that serve every workload. They read exact data, and are not for release."""
