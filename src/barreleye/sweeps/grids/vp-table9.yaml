title: "Visual prompting, Table 9: optimizers"
recipe: paper-vp
axes:
  optimizer.name: [sgd, adamw, rmsprop]
  prompt_optimizer.name: [sgd, adamw, rmsprop]
metrics: [polygon.paper_miou, polygon.mean_iou, polygon.ap50]
published:
  polygon.paper_miou: [
    0.5904, 0.5496, 0.5068,
    0.5817, 0.5521, 0.5886,
    0.5874, 0.5478, 0.5516,
  ]
