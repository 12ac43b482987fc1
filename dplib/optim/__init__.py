"""What is done with a noised gradient. All of it is post-processing, and costs no privacy."""
