# The images are augmented when they are rendered, so the backbone sees each of them only once.
model: road
ray_branch: false
tuning: pt
augment: none
epochs: 6
batch_size: 2
optimizer: {learning_rate: 0.0001, weight_decay: 0.05}
new_layer_lr_multiplier: 16
val_fraction: 0
validation: false
export_checkpoint: last
