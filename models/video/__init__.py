"""Classifiers of video and audio clips."""
