"""The plain data that every other part exchanges."""
