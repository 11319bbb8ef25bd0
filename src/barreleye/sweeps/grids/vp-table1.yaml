title: "Visual prompting, Table 1: mean IoU by backbone and tuning"
recipe: paper-vp
axes:
  method:
    Scratch: {tuning: scratch, prompt: none}
    Zero-shot: {tuning: zero-shot, prompt: none}
    PT w/o VP: {tuning: pt, prompt: none}
    FT w/o VP: {tuning: ft, prompt: none}
    PT w/ VP: {tuning: pt, prompt: "frame:50"}
    FT w/ VP: {tuning: ft, prompt: "frame:70"}
  backbone:
    Darknet53: {model: darknet53}
    ResNet50: {model: resnet50}
    VGG19: {model: vgg19}
    Swin-T: {model: swin-t}
    Swin-S: {model: swin-s}
special:  # the width that the paper found best for each backbone
  PT w/ VP & ResNet50: {prompt: "frame:70"}
  PT w/ VP & VGG19: {prompt: "frame:70"}
  PT w/ VP & Swin-S: {prompt: "frame:30"}
  FT w/ VP & ResNet50: {prompt: "frame:50"}
  FT w/ VP & VGG19: {prompt: "frame:30"}
notes:
  ResNet50: full width, with DETR's COCO weights; the paper's has half the width
  VGG19: ImageNet weights; the paper's are from COCO
metrics: [polygon.paper_miou, polygon.mean_iou, polygon.ap50]
published:
  polygon.paper_miou: [
    0.5276, 0.4042, 0.5325, 0.3170, 0.4243,
    0.2304, 0.2222, 0.2357, 0.1850, 0.1814,
    0.5188, 0.4791, 0.5136, 0.4160, 0.4355,
    0.5842, 0.5694, 0.5472, 0.4919, 0.5071,
    0.5365, 0.5100, 0.5344, 0.4247, 0.4365,
    0.5904, 0.5811, 0.6050, 0.5038, 0.5082,
  ]
