"""Build a pseudo-labeled dataset for a student from unlabeled footage. Does not import torch."""
