"""One reader a file format. Nothing here knows Lightning."""
