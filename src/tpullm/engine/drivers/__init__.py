"""Loops over the step: generation, beams and scoring."""
