"""What the workloads on series share."""
