"""What images and tables share: classifying records that are each an array of one shape."""
