title: "Visual prompting, Table 3: tunable parameters"
recipe: paper-vp
axes:
  backbone:
    Darknet53: {model: darknet53}
    ResNet50: {model: resnet50}
    VGG19: {model: vgg19}
    Swin-T: {model: swin-t}
    Swin-S: {model: swin-s}
  method:
    PT w/o VP: {tuning: pt, prompt: none}
    PT w/ VP: {tuning: pt, prompt: "frame:30"}
    FT w/o VP: {tuning: ft, prompt: none}
    FT w/ VP: {tuning: ft, prompt: "frame:30"}
set: {epochs: 0}  # counting needs no training
notes:
  ResNet50: full width, with DETR's COCO weights; the paper's has half the width
  VGG19: ImageNet weights; the paper's are from COCO
  PT w/o VP: the paper counts 80 classes, and no adapters
metrics: [tunable_parameters]
published:
  tunable_parameters: [
    27150000, 27340000, 54230000, 54420000,
    27150000, 27340000, 35940000, 36140000,
    27150000, 27340000, 47710000, 47900000,
    18500000, 18690000, 46020000, 46210000,
    18500000, 18690000, 67340000, 67530000,
  ]
