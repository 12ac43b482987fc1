"""What each stage of dvc.yaml does, reserving budget and releasing included."""
