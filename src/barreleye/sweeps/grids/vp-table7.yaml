title: "Visual prompting, Table 7: prompt designs"
recipe: paper-vp
axes:
  tuning: [pt, ft]
  design:
    frame: {prompt: "frame:70"}
    canvas: {prompt: "canvas:70"}
    fill: {prompt: "fill:70"}
    ring: {prompt: "ring:70"}
special:
  pt & frame: {prompt: "frame:50"}
  pt & canvas: {prompt: "canvas:50"}
  pt & fill: {prompt: "fill:50"}
  pt & ring: {prompt: "ring:50"}
metrics: [polygon.paper_miou, polygon.mean_iou, polygon.ap50]
published:
  polygon.paper_miou: [
    0.5365, 0.5355, 0.4921, 0.5261,
    0.5904, 0.5831, 0.5794, 0.5929,
  ]
