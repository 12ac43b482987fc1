"""Files, and the tables, numbers and times in them."""
