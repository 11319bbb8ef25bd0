title: "Visual prompting, Table 2: mAP by backbone and tuning"
recipe: paper-vp
axes:
  method:
    Scratch: {tuning: scratch, prompt: none}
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
metrics: [polygon.ap50, polygon.ap, box.ap50]
published:
  polygon.ap50: [
    0.3678, 0.3016, 0.4008, 0.3708, 0.3789,
    0.4435, 0.4094, 0.4507, 0.4627, 0.4786,
    0.4994, 0.4715, 0.5128, 0.4767, 0.5051,
    0.4546, 0.4252, 0.4578, 0.4672, 0.4891,
    0.5135, 0.4785, 0.5456, 0.4823, 0.5122,
  ]
