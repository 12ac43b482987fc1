"""Classification of images, and of two-patch data."""
