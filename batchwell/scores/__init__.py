"""Scores, their protocols, and the published benchmarks that they are held against."""
