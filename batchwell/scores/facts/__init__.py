"""What is known about data, a model, its training and its scores, and how each compares with a benchmark."""
