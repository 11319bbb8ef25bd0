# "Vehicle Detection Algorithm Based on Fisheye Camera in Parking Environment".
# docs/parking.md lists which of these values the paper does not specify.
model: parking-s
view: raw
image_size: 640
epochs: 150
batch_size: 32
optimizer: {name: sgd, learning_rate: 0.01, momentum: 0.937, weight_decay: 0.0005, min_lr_ratio: 0.01}
new_layer_lr_multiplier: 1
warmup_ratio: 0.02
max_grad_norm: null
augment: {mosaic: 1}  # as in YOLOv5's own recipe
val_fraction: 0.1
test_fraction: 0.1
