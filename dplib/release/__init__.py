"""The release: the one folder that may leave the workspace."""
