"""Any data that slots can describe."""
