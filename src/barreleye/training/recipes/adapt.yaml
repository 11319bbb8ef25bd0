# Few images from few cameras: strong augmentation, and many cheap steps.
freeze_batch_norm: true
freeze: 2
lwf_weight: 4
ignored: keep
batch_size: 6
balanced_sampling: true
optimizer: {learning_rate: 0.0005}
new_layer_lr_multiplier: 4
augment: {crop: 288, scale: 1.3, copy_paste: 0.5}
val_fraction: 0
validation: false
export_checkpoint: last
