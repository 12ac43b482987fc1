"""The recipes' public data, and how it is downloaded."""
