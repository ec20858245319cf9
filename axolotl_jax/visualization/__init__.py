"""Figures of observations, results, training samples and scores."""
