# "Fisheye Object Detection with Visual Prompting-Aided Fine-Tuning", for WoodScape.
# docs/visual-prompting.md lists which of these values the paper does not specify.
model: darknet53
head: polar
crossing: first
view: raw
image_size: 640
tuning: ft
freeze_batch_norm: false
prompt: frame:70
prompt_init: normal
epochs: 300
batch_size: 20
optimizer: {name: sgd, learning_rate: 0.0001, momentum: 0.9, min_lr_ratio: 1}
prompt_optimizer: {name: sgd, learning_rate: 1, momentum: 0.9, min_lr_ratio: 0}
new_layer_lr_multiplier: 1
warmup_ratio: 0
max_grad_norm: null
ema_decay: 0
loss: {rays: 24, box: 5, by_area: false}
augment: none
ignored: background
val_fraction: 0.2
val_interval: 5
export_checkpoint: last
