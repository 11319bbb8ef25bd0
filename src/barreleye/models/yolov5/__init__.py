"""YOLOv5, and the parking detector that is built on it."""
