title: "Visual prompting, Table 8: prompt initialization"
recipe: paper-vp
axes:
  prompt:
    w/o VP: {prompt: none}
    w/ VP: {prompt: "frame:70"}
  prompt_init: [normal, uniform, zero]
special:  # with no prompt to initialize, this row can only be three seeds of one run
  w/o VP & uniform: {seed: 1}
  w/o VP & zero: {seed: 2}
metrics: [polygon.paper_miou, polygon.mean_iou, polygon.ap50]
published:
  polygon.paper_miou: [
    0.5842, 0.5652, 0.5566,
    0.5904, 0.5788, 0.5809,
  ]
