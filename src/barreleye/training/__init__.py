"""Training: recipe -> batches -> `Trainer.train_step` -> callbacks."""
