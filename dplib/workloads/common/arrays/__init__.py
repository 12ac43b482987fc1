"""What the workloads on images and tables share: records that are arrays of one shape."""
