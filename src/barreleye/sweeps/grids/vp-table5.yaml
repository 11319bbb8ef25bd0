title: "Visual prompting, Table 5: the prompt with each tuning method"
recipe: paper-vp
axes:
  prompt:
    w/o VP: {prompt: none}
    w/ VP: {prompt: "frame:70"}
  tuning: [pt, ft, bias, l2sp, pt-ft]
special:
  w/ VP & pt: {prompt: "frame:50"}
metrics: [polygon.paper_miou, polygon.mean_iou, polygon.ap50]
published:
  polygon.paper_miou: [
    0.5188, 0.5842, 0.5356, 0.5775, 0.5683,
    0.5365, 0.5904, 0.5396, 0.5887, 0.5693,
  ]
