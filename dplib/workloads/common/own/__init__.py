"""What the workloads share to train a model of the user's own, which a factory builds."""
