title: "Visual prompting, Table 6: padding width"
recipe: paper-vp
axes:
  tuning: [pt, ft]
  padding:
    0: {prompt: none}
    30: {prompt: "frame:30"}
    50: {prompt: "frame:50"}
    70: {prompt: "frame:70"}
  backbone:
    Darknet53: {model: darknet53}
    ResNet50: {model: resnet50}
    VGG19: {model: vgg19}
    Swin-T: {model: swin-t}
    Swin-S: {model: swin-s}
notes:
  ResNet50: full width, with DETR's COCO weights; the paper's has half the width
  VGG19: ImageNet weights; the paper's are from COCO
metrics: [polygon.paper_miou, polygon.mean_iou, polygon.ap50]
published:
  polygon.paper_miou: [
    0.5188, 0.4791, 0.5136, 0.4160, 0.4355,
    0.5138, 0.4982, 0.5048, 0.4132, 0.4365,
    0.5365, 0.5030, 0.5272, 0.4247, 0.4331,
    0.5304, 0.5100, 0.5344, 0.4001, 0.4248,
    0.5842, 0.5694, 0.5472, 0.4919, 0.5071,
    0.5619, 0.5706, 0.6050, 0.4852, 0.5003,
    0.5692, 0.5811, 0.5639, 0.4919, 0.4928,
    0.5904, 0.5635, 0.5073, 0.5038, 0.5082,
  ]
