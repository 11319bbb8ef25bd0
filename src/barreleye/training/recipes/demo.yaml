# Random weights and a small image size, so that the demo needs no download and few minutes.
tuning: scratch
prompt: frame:8
image_size: 160
batch_size: 16
new_layer_lr_multiplier: 1
optimizer: {learning_rate: 0.004}
augment: {rotate: 180, scale: 1.05, translate: 0.02, color_jitter: 0.1}
