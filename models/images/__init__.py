"""Models of binary images."""
