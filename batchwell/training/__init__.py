"""What every run keeps track of, whatever its model: how it was trained, and what a resume must honour."""
