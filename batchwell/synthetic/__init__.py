"""Small, learnable corpora in the true file formats."""
