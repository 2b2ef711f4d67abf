"""The readers that several families use. Nothing here knows Lightning."""
